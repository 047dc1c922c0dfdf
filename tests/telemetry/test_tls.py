"""The connection that Celery makes for a worker checks certificates as the fleet's others do."""

import subprocess

import redis

from tests.conftest import running
from tests.support import servers
from tests.telemetry.support import APP, Flower


class RedisWithTls(servers.Redis):
    def prepare(self):
        self.tls_port = servers.free_port()
        options = (
            "-x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        openssl = servers.program("openssl", "openssl")
        subprocess.run([openssl, "req", *options.split()], cwd=self.folder, check=True, capture_output=True)

    def launch(self):
        options = f"--bind 127.0.0.1 --port {self.port} --tls-port {self.tls_port} --tls-auth-clients no"
        files = "--tls-cert-file cert --tls-key-file key"
        return self.spawn(servers.program("redis-server", "redis-server"), *options.split(), *files.split())


def test_a_worker_reads_only_from_a_broker_whose_certificate_it_trusts(deploy):
    with running(RedisWithTls()) as server:
        fleet = deploy(APP, f"rediss://127.0.0.1:{server.tls_port}/0")
        doubter = fleet.worker(wait=False)
        servers.wait_until(lambda: "Cannot reach the broker" in doubter.output() or doubter.is_ready(), 60)
        assert not doubter.is_ready()
        with redis.Redis.from_url(server.url) as client:
            assert not client.keys()
        fleet.variables["SSL_CERT_FILE"] = server.folder / "cert"
        fleet.worker()
        with Flower(fleet) as flower:
            servers.wait_until(flower.workers)
            assert f"toolfleet.{fleet.name}.intake" in flower.get("/broker")
