"""The chart as Helm and Kubernetes see it."""

import json

import pytest

from tests.deploy.programs import ApiServer, Etcd, helm, output, render
from tests.support.corpus import outside_file
from toolfleet_workers.settings import Settings

EVERYTHING = {
    "autoscaling": {"enabled": True},
    "serve": {"enabled": True},
    "queues": {"Slow_Reports": {"minReplicas": 0, "graceSeconds": 600}, "slow-reports": {}, "q" * 64: {}},
    "env": [{"name": "TOOLFLEET_LOG_FORMAT", "value": "text"}],
    "envFrom": [{"secretRef": {"name": "payments"}}],
}


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_passes_lint(values):
    assert "0 chart(s) failed" in output(helm("lint", "--strict", **values))


def test_kubernetes_accepts_it_under_the_restricted_standard():
    crds = [outside_file("keda", f"keda.sh_{kind}.yaml") for kind in ("scaledobjects", "triggerauthentications")]
    objects = render(**EVERYTHING)
    with Etcd() as etcd, ApiServer(etcd) as cluster:

        def create(*items):
            listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
            options = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
            return cluster.kubectl("create", *options, "--filename=-", stdin=listed)

        output(cluster.kubectl("create", *(f"--filename={crd}" for crd in crds)))
        output(cluster.kubectl("wait", "--for=condition=Established", "crd", "--all"))
        output(cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"))
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": each["spec"]["template"]["spec"]}
            for (kind, name), each in objects.items()
            if kind in ("Deployment", "Job")
        ]
        assert len(pods) == 7
        assert output(create(*objects.values(), *pods)).count("created") == len(objects) + len(pods)
        installed = helm("install", "shop", "--no-hooks", f"--kubeconfig={cluster.config}", **EVERYTHING)
        assert "toolfleet doctor" in output(installed)

        # The server does check these two things.
        del pods[0]["spec"]["securityContext"]
        assert "violates PodSecurity" in create(pods[0]).stderr
        scaled = objects["ScaledObject", "shop-worker-default"]
        scaled["spec"]["misspelt"] = 1
        assert "unknown field" in create(scaled).stderr


def test_by_default_there_are_workers_a_migration_and_flower():
    assert render().keys() == {
        ("Deployment", "shop-worker-default"),
        ("PodDisruptionBudget", "shop-worker-default"),
        ("Job", "shop-migrate"),
        ("Deployment", "shop-flower"),
        ("Service", "shop-flower"),
    }


def test_a_queue_overrides_the_defaults_and_its_grace_period_covers_its_drain():
    objects = render(autoscaling={"enabled": True}, queues={"slow": {"minReplicas": 0, "graceSeconds": 900}})
    for queue, replicas, drain in (("default", 2, 600), ("slow", 0, 900)):
        deployment = objects["Deployment", f"shop-worker-{queue}"]["spec"]
        pod = deployment["template"]["spec"]
        variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
        told = json.loads(variables["TOOLFLEET_KILL_AFTER_SECONDS"])[queue]
        assert pod["terminationGracePeriodSeconds"] == told == drain + 30
        assert "replicas" not in deployment
        assert objects["ScaledObject", f"shop-worker-{queue}"]["spec"]["minReplicaCount"] == replicas


def test_the_server_gets_the_settings_for_signing_in(monkeypatch):
    oidc = {"issuer": "https://id.example", "clientId": "c", "consoleUrl": "https://fleet.example"}
    oidc |= {"sessionSeconds": 900, "tenantsMap": {"staff": ["*"]}}
    pod = render(serve={"enabled": True, "oidc": oidc})["Deployment", "shop-serve"]["spec"]["template"]["spec"]
    variables = {each["name"]: each for each in pod["containers"][0]["env"] if "OIDC" in each["name"]}
    assert variables.pop("TOOLFLEET_OIDC_CLIENT_SECRET")["valueFrom"]["secretKeyRef"]["key"] == "oidc-client-secret"
    for name, each in variables.items():
        monkeypatch.setenv(name, each["value"])
    assert sorted(map(str, Settings().model_dump(exclude_defaults=True).values())) == sorted(map(str, oidc.values()))


@pytest.mark.parametrize(
    ("values", "told"),
    [
        ({"serve": {"oidc": {"issuer": "https://id.example"}}}, "clientId"),
        ({"image": ""}, "image"),
        ({"fleet": "x' OR 1=1"}, "fleet"),
        ({"queues": {"a'b": {}}}, "a'b"),
        ({"worker": {"concurency": 5}}, "concurency"),
        ({"worker": {"minReplicas": 0}}, "Some queue needs minReplicas"),
        ({"worker": {"minReplicas": 11}, "autoscaling": {"enabled": True}}, "above maxReplicas"),
    ],
)
def test_bad_values_are_refused(values, told):
    refused = helm("template", "shop", **values)
    assert refused.returncode != 0
    assert told in refused.stderr.replace("\\'", "'")
