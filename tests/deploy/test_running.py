"""The chart's and the Compose file's own commands, variables, probes and query, on real local servers.

No container engine is involved. Each container is a process, with loopback where it says 0.0.0.0.
"""

import contextlib
import json
import re
import subprocess
import urllib.error
from urllib.parse import quote

import psycopg
import pytest

from tests.deploy.programs import DEPLOY, Prometheus, execute, output, render
from tests.support.processes import COMMAND, environment
from tests.support.servers import free_port, wait_until
from tests.support.turns import call, one, submit
from tests.telemetry.support import APP, fetch, scrape, url_of
from toolfleet_producers import Client

LOGIN = "operator:let-me-in"

SLOW_TOOLS = """
from toolfleet_workers import Fleet

fleet = Fleet("shop")
export = fleet.tool(name="export", description="Export.", queue="slow", timeout=900)(lambda: None)

@fleet.bulk(export, description="Export all.", approval=True)
def export_all():
    yield []

for attach in (export_all.authorize, export_all.check, export_all.preview):
    attach(lambda ctx, args: True)
"""


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:

        def launch(arguments, variables):
            def local(text):
                return text.replace("0.0.0.0", "127.0.0.1")

            variables = {name: local(value) for name, value in variables.items()}
            process = subprocess.Popen(
                [*COMMAND, *map(local, arguments)], env=environment(FOLDER=tmp_path, **variables), cwd=tmp_path
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        yield launch


def answers(process, url):
    assert process.poll() is None
    with contextlib.suppress(urllib.error.URLError, ConnectionError):
        return fetch(url)[0] == 200


def test_the_charts_pods_run_and_its_query_counts_what_more_workers_would_help(
    launch, tmp_path, fleet, redis_server, postgresql_server
):
    ledger = postgresql_server.new_database()
    secret = {"broker-url": redis_server.url, "database-url": ledger, "flower-login": LOGIN}
    objects = render(
        app=APP,
        fleet=fleet.name,
        env=[{"name": "FLEET", "value": fleet.name}, {"name": "TOOLFLEET_LEASE_SECONDS", "value": "3"}],
        autoscaling={"enabled": True},
        queues={"default": {"port": free_port(), "concurrency": 4}, "reports": {"port": free_port(), "minReplicas": 0}},
        flower={"port": free_port()},
        serve={"enabled": True, "port": free_port()},
    )

    def start(kind, name):
        (container,) = objects[kind, name]["spec"]["template"]["spec"]["containers"]
        assert container["command"] == ["toolfleet"]
        variables = {}
        for variable in container["env"]:
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            if not source or source["key"] in secret or not source["optional"]:
                variables[variable["name"]] = secret[source["key"]] if source else variable["value"]
        process = launch(container["args"], variables)
        for port in container.get("ports", ()):
            process.url = f"http://127.0.0.1:{port['containerPort']}"
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert container[probe]["httpGet"]["port"] == port["name"]
                url = process.url + container[probe]["httpGet"]["path"]
                wait_until(lambda: answers(process, url), 60, probe)  # noqa: B023
        return process

    def demand(queue):
        (trigger,) = objects["ScaledObject", f"shop-worker-{queue}"]["spec"]["triggers"]
        (source,) = objects["TriggerAuthentication", trigger["authenticationRef"]["name"]]["spec"]["secretTargetRef"]
        with psycopg.connect(secret[source["key"]]) as connection:
            return connection.execute(trigger["metadata"]["query"]).fetchone()[0]

    assert start("Job", "shop-migrate").wait(60) == 0
    flower, worker = start("Deployment", "shop-flower"), start("Deployment", "shop-worker-default")
    start("Deployment", "shop-serve")
    assert [fetch(flower.url, login)[0] for login in (None, LOGIN)] == [401, 200]
    with Client(fleet.name, broker_url=redis_server.url) as client:
        assert one(client, call("refund", secret="s")).status == "pending_approval"
        assert (demand("default"), demand("reports")) == (0, 0)
        for calls, expected in (
            ([call("echo", secret="s", until="first")] * 20, 20),
            ([call("limited", until="second")] * 50 + [call("echo", secret="s", until="second")] * 2, 3),
        ):
            handle = submit(client, *calls)
            wait_until(lambda: demand("default") == expected, what=f"a demand of {expected}")  # noqa: B023
            (tmp_path / calls[0].arguments["until"]).touch()
            assert all(result.ok for result in handle.result(60).results)

        waiting = submit(client, call("report"), call("report"))
        assert (demand("default"), demand("reports")) == (0, 2)
        start("Deployment", "shop-worker-reports")
        assert all(result.ok for result in waiting.result(60).results)
        assert demand("reports") == 0
    for process in (worker, flower):
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize(("queues", "status"), [({"slow": {}}, 2), ({"slow": {"graceSeconds": 915}}, 0)])
def test_the_migration_job_stops_a_release_whose_pods_would_be_killed_too_soon(launch, tmp_path, queues, status):
    (tmp_path / "shop.py").write_text(SLOW_TOOLS)
    (container,) = render(queues=queues)["Job", "shop-migrate"]["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value", f"sqlite:///{tmp_path}/ledger.db") for each in container["env"]}
    assert launch(container["args"], variables).wait(60) == status
    assert (tmp_path / "ledger.db").exists() == (status == 0)


def test_the_compose_services_run(launch, redis_server, postgresql_server):
    arguments = ["--file", DEPLOY / "compose.yaml", "--env-file=/dev/null", "--profile=serve", "config"]
    assert execute("docker-compose", *arguments).returncode != 0, "there are no default passwords"
    given = {"REDIS_PASSWORD": "a", "POSTGRES_PASSWORD": "b", "FLOWER_BASIC_AUTH": LOGIN}
    services = json.loads(output(execute("docker-compose", *arguments, "--format=json", **given)))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert [name for name, service in services.items() if service.get("profiles")] == ["serve"]
    assert services["worker"]["stop_grace_period"] == "10m30s"
    assert services["worker"]["environment"]["TOOLFLEET_KILL_AFTER_SECONDS"] == "630"
    here = {
        "redis://:a@redis:6379/0": redis_server.url,
        "postgresql://toolfleet:b@postgres:5432/toolfleet": postgresql_server.new_database(),
        "9100": str(free_port()),
        "5555": str(free_port()),
    }

    def start(name):
        variables = {key: here.get(value, value) for key, value in services[name]["environment"].items()}
        return launch([here.get(word, word) for word in services[name]["command"]], variables)

    assert start("migrate").wait(60) == 0
    worker, flower = start("worker"), start("flower")
    health = re.search(r"http://[^']+", services["worker"]["healthcheck"]["test"][-1])[0]
    wait_until(lambda: answers(worker, health.replace("9100", here["9100"])), 60)
    url = f"http://127.0.0.1:{here['5555']}"
    wait_until(lambda: answers(flower, f"{url}/healthcheck"), 60)
    wait_until(lambda: json.loads(fetch(f"{url}/workers?json=1", LOGIN)[1])["data"])


def test_prometheus_runs_the_alerts_and_the_dashboard_on_a_workers_metrics(deploy):
    fleet = deploy(APP)
    worker, client = fleet.worker("--http-port=0"), fleet.client()
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    one(client, call("charge", secret="s"))
    used = set(re.findall(r"toolfleet_\w+", (DEPLOY / "monitoring/alerts.yml").read_text() + str(queries)))
    assert used <= {name for name, *_ in scrape(worker)}

    with Prometheus(url_of(worker).removeprefix("http://")) as prometheus:

        def every_panel_has_data():
            for tool in ("crash", "flaky", "refund"):
                one(client, call(tool, secret="s"))
            filled = (query.replace("$fleet", fleet.name).replace("$__rate_interval", "1m") for query in queries)
            return all(prometheus.ask(f"query?query={quote(query)}")["result"] for query in filled)

        def raised():
            (group,) = prometheus.ask("rules")["groups"]
            assert not [rule["lastError"] for rule in group["rules"] if rule["health"] == "err"]
            return {rule["name"] for rule in group["rules"] if rule["alerts"]}

        wait_until(every_panel_has_data, 60)
        wait_until(lambda: every_panel_has_data() and raised() == {"ToolfleetUnknownOutcome", "ToolfleetToolIsFailing"})
        worker.kill()
        wait_until(lambda: "ToolfleetNoReadyWorker" in raised())
