"""Helm, a Kubernetes API server and Prometheus, on loopback."""

import json
import os
import secrets
import shutil
import signal
import subprocess

import pytest
import yaml

from tests.support.processes import ROOT
from tests.support.servers import Server, free_port
from tests.telemetry.support import fetch

DEPLOY = ROOT / "deploy"
REQUIRED = {"image": "shop-tools:1", "app": "shop:fleet", "fleet": "shop"}


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    how = 'export PATH="$PATH:$(.ci/kubernetes-tools | tail -n 1)"'
    return shutil.which(name) or lacking(f"{name} is not installed: {how}")


def execute(name, *arguments, stdin=None, **variables):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, input=stdin, env=os.environ | variables, capture_output=True, text=True)


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def helm(*arguments, **values):
    return execute("helm", *arguments, DEPLOY / "chart", "--values=-", stdin=json.dumps(REQUIRED | values))


def render(**values):
    """The chart's objects, by kind and name."""
    objects = filter(None, yaml.safe_load_all(output(helm("template", "shop", **values))))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


class Etcd(Server):
    stop_signal = signal.SIGKILL

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def launch(self):
        urls = [f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")]
        peers = f"--listen-peer-urls=http://127.0.0.1:{free_port()}"
        return self.spawn(program("etcd"), *urls, peers, "--unsafe-no-fsync")

    def ping(self):
        assert fetch(f"{self.url}/health")[0] == 200


class ApiServer(Server):
    stop_signal = signal.SIGKILL

    def __init__(self, etcd):
        super().__init__()
        self.etcd = etcd

    def prepare(self):
        program("kubectl")
        output(execute("openssl", "genrsa", "-out", self.folder / "key", "2048"))
        token = secrets.token_hex(16)
        (self.folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "certs/apiserver.crt"}
        self.config = self.folder / "config"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))
        self.config.chmod(0o600)

    def launch(self):
        options = {
            "etcd-servers": self.etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "cert-dir": "certs",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "service-account-issuer": "https://localhost",
            "service-account-key-file": "key",
            "service-account-signing-key-file": "key",
            "token-auth-file": "tokens",
            "disable-admission-plugins": "ServiceAccount",  # no controller runs to make the default one
        }
        return self.spawn(program("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items()))

    def kubectl(self, *arguments, stdin=None):
        own = [f"--kubeconfig={self.config}", f"--cache-dir={self.folder}/cache"]
        return execute("kubectl", *own, *arguments, stdin=stdin)

    def ping(self):
        output(self.kubectl("get", "--raw=/readyz"))


class Prometheus(Server):
    stop_signal = signal.SIGKILL

    def __init__(self, target):
        super().__init__()
        self.target = target
        self.url = f"http://127.0.0.1:{self.port}"

    def launch(self):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(DEPLOY / "monitoring/alerts.yml")],
            "scrape_configs": [{"job_name": "workers", "static_configs": [{"targets": [self.target]}]}],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        return self.spawn(program("prometheus"), f"--web.listen-address=127.0.0.1:{self.port}")

    def ping(self):
        assert fetch(f"{self.url}/-/ready")[0] == 200

    def ask(self, path):
        status, text = fetch(f"{self.url}/api/v1/{path}")
        assert status == 200, text
        return json.loads(text)["data"]
