"""The connection that Celery makes for a worker checks certificates as the fleet's others do."""

from tests.conftest import running
from tests.support import servers
from tests.telemetry.support import APP, Flower


def test_a_worker_reads_only_from_a_broker_whose_certificate_it_trusts(deploy, tmp_path):
    with running(servers.Redis(certificate=servers.make_certificate(tmp_path))) as server:
        fleet = deploy(APP, f"{server.url}?ssl_cert_reqs=CERT_REQUIRED", TOOLFLEET_REDIS_URL="")
        doubter = fleet.worker(wait=False)
        servers.wait_until(lambda: "its certificate is not trusted" in doubter.output() or doubter.is_ready(), 60)
        assert not doubter.is_ready()
        assert not server.command("KEYS", "*")
        doubter.kill()
        fleet.variables["SSL_CERT_FILE"] = server.certificate
        fleet.worker()
        with Flower(fleet) as flower:
            servers.wait_until(flower.workers)
            assert f"toolfleet.{fleet.name}.intake" in flower.get("/broker")
