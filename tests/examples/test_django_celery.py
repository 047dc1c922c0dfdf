"""The example as its README runs it: a Celery worker, a toolfleet worker and Django, on one Redis."""

import json
import subprocess
import sys

from tests.support.processes import ROOT, environment

PROJECT = ROOT / "examples/django_celery"

IN_THE_SHELL = """
import doctest, json, os
from django.test import Client
from shop.tools import get_client
from toolfleet_contracts import Actor

readme = open(os.environ["PYTHONPATH"] + "/README.md").read().replace("```", "")
sample = doctest.DocTestParser().get_doctest(readme, {"Order": Order, "User": User}, "README", None, 0)
assert doctest.DocTestRunner().run(sample) == (0, 7)

cy, bob = (User.objects.create_user(name, f"{name}@example.com") for name in ("cy", "bob"))
order = Order.objects.create(customer=cy, item="teapot")

def run(user, turn, tool, **arguments):
    use = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": arguments}
    response = {"type": "message", "role": "assistant", "stop_reason": "tool_use", "content": [use]}
    browser = Client(headers={"host": "localhost"})
    browser.force_login(user)
    answer = browser.put(f"/conversations/c/turns/{turn}", json.dumps(response))
    assert answer.status_code == 200, answer
    handle = get_client().attach(actor=Actor(tenant="shop", id=str(user.pk)), conversation=f"{user.pk}/c", turn=turn)
    (result,) = handle.result(60, until="decided").results
    return result.code or result.output

print(json.dumps([
    run(bob, "1", "cancel_order", order_id=order.id),
    run(cy, "1", "cancel_order", order_id=order.id),
    run(cy, "2", "cancel_order", order_id=order.id),
    run(cy, "3", "list_orders"),
    run(cy, "4", "get_statement"),
    run(bob, "2", "get_statement"),
]))
"""


def test_tools_and_tasks_work_together(deploy, redis_server, tmp_path):
    url = redis_server.url.removesuffix("0") + "7"  # the fleet's name is fixed, so it gets a database of its own
    django = {"DJANGO_SETTINGS_MODULE": "shop.settings", "CELERY_BROKER_URL": url, "PYTHONPATH": PROJECT}
    fleet = deploy("shop.tools:fleet", url, f"sqlite:///{tmp_path}/ledger.db", **django)
    options = {"cwd": tmp_path, "env": environment(**fleet.variables)}

    def manage(*arguments):
        done = subprocess.run([sys.executable, PROJECT / "manage.py", *arguments], capture_output=True, **options)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout

    command = [sys.executable, "-m", "celery", "-A", "shop", "worker", "-P", "solo", "--without-mingle"]
    with subprocess.Popen(command, **options) as celery:
        try:
            assert fleet.cli("migrate").returncode == 0
            worker = fleet.worker(wait=False)
            manage("migrate", "--skip-checks")
            worker.wait_ready()
            answers = json.loads(manage("shell", "-v0", "-c", IN_THE_SHELL))
        finally:
            celery.kill()
    listed = [{"id": 2, "item": "teapot", "status": "cancelled"}]
    assert answers == ["FORBIDDEN", "Cancelled.", "Cancelled.", listed, "2,teapot,cancelled", "NO_STATEMENT"]
    mail = "".join(path.read_text() for path in tmp_path.glob("mail/*"))  # its tasks were ahead of the statement's
    assert [mail.count(f"We will not send the {item}.") for item in ("kettle", "teapot")] == [1, 1]
