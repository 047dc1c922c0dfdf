"""The example as its README runs it: a Celery worker, a toolfleet worker and Django, on one Redis."""

import json
import subprocess
import sys

from tests.support.processes import ROOT, environment
from tests.support.servers import wait_until

PROJECT = ROOT / "examples/django_celery"

IN_THE_SHELL = """
import json
from django.test import Client
from shop.tools import client
from toolfleet_contracts import Actor

ada, bob = (User.objects.create_user(name, f"{name}@example.com") for name in ("ada", "bob"))
order = Order.objects.create(customer=ada, item="kettle")

def run(user, turn, tool, **arguments):
    use = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": arguments}
    response = {"type": "message", "role": "assistant", "stop_reason": "tool_use", "content": [use]}
    browser = Client(headers={"host": "localhost"})
    browser.force_login(user)
    answer = browser.put(f"/conversations/c/turns/{turn}", json.dumps(response))
    assert answer.status_code == 200, answer
    handle = client.attach(actor=Actor(tenant="shop", id=str(user.pk)), conversation=f"{user.pk}/c", turn=turn)
    (result,) = handle.result(60, until="decided").results
    return result.code or result.output

print(json.dumps([
    run(bob, "1", "cancel_order", order_id=order.id),
    run(ada, "1", "cancel_order", order_id=order.id),
    run(ada, "2", "cancel_order", order_id=order.id),
    run(ada, "3", "list_orders"),
    run(ada, "4", "get_statement"),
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
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    command = [sys.executable, "-m", "celery", "-A", "shop", "worker", "-P", "solo", "--without-mingle"]
    with subprocess.Popen(command, **options) as celery:
        try:
            assert fleet.cli("migrate").returncode == 0
            worker = fleet.worker(wait=False)
            manage("migrate", "--skip-checks")
            worker.wait_ready()
            answers = json.loads(manage("shell", "-v0", "-c", IN_THE_SHELL))
            (mail,) = wait_until(lambda: list(tmp_path.glob("mail/*")))
        finally:
            celery.kill()
    listed = [{"id": 1, "item": "kettle", "status": "cancelled"}]
    assert answers == ["FORBIDDEN", "Cancelled.", "Cancelled.", listed, "1,kettle,cancelled", "NO_STATEMENT"]
    assert mail.read_text().count("We will not send the kettle.") == 1
