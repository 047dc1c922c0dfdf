"""`toolfleet call`."""

import json

import pytest
from typer.testing import CliRunner

from tests.support.processes import toolfleet
from toolfleet_contracts import ConfigurationError
from toolfleet_workers import Context, Deferred, ToolError
from toolfleet_workers.cli import common
from toolfleet_workers.cli.commands import app


@pytest.fixture
def paid():
    return []


@pytest.fixture
def call(fleet, paid, monkeypatch):
    @fleet.tool(roles={"verified"}, approval=lambda args: args.amount > 100, approvers={"finance"})
    def refund(ctx: Context, amount: int):
        """Refund."""
        print("noise")
        if error := {1: ToolError("NO", "No."), 2: KeyError("lost"), 3: Deferred(poll_after=0)}.get(amount):
            raise error
        paid.append(amount)
        return [ctx.actor.tenant, ctx.actor.id, ctx.metadata]

    refund.authorize(lambda ctx, args: ctx.actor.id != "thief")
    refund.preview(lambda ctx, args: f"Pay {args.amount}")
    refund.poll(lambda ctx, args, job: "Polled.")
    monkeypatch.setattr(common, "load_fleet", lambda _: fleet)
    monkeypatch.setattr(common, "start_logging", lambda: None)
    return lambda *words, **options: CliRunner().invoke(app, ["call", "--app", "shop", *words], **options)


@pytest.mark.parametrize(
    ("arguments", "options", "status", "said", "runs"),
    [
        ('{"amount": 1}', "", 4, '"NO"', False),
        ('{"amount": 2}', "", 5, "KeyError", False),
        ('{"amount": 3}', "", 0, "Polled.", False),
        ('{"amount": "x"}', "", 4, "INVALID_ARGUMENTS", False),
        ("{amount: 5}", "", 4, "JSON", False),
        ('{"amount": 5}', "--actor thief", 4, "FORBIDDEN", False),
        ('{"amount": 5}', "--dry-run", 0, "Pay 5", False),
        ('{"amount": 500}', "", 5, "--approve", False),
        ('{"amount": 500}', "--approve --actor approver", 0, "Pay 500", True),
    ],
)
def test_the_exit_status_follows_the_outcome(call, paid, arguments, options, status, said, runs):
    done = call("refund", arguments, "--role", "verified", *options.split())
    assert (done.exit_code, said in done.output, bool(paid)) == (status, True, runs), done.output


def test_standard_output_holds_only_the_result(call):
    actor = ["--tenant", "acme", "--actor", "u-1", "--role", "verified"]
    done = call("refund", "-", *actor, "--metadata", '{"a": 1}', "--json", input='{"amount": 5}')
    assert json.loads(done.stdout)["output"] == ["acme", "u-1", {"a": 1}]


def test_a_mistake_is_named(call):
    hidden = call("refund", '{"amount": 5}')
    assert (hidden.exit_code, "--role verified" in hidden.stderr) == (4, True)
    for words, said in ((["refnd"], "Nearest: refund"), (["refund", "--metadata", "[]"], "JSON object")):
        error = call(*words).exception
        assert isinstance(error, ConfigurationError) and said in str(error)


def test_it_leaves_the_fleets_servers_and_the_folder_alone(tmp_path):
    ledger = f"sqlite:///{tmp_path}/production.db"
    (tmp_path / "shop.py").write_text(
        "from toolfleet_workers import Fleet, Limit\n"
        f"fleet = Fleet('shop', database_url={ledger!r})\n"
        "fleet.tool(name='ping', description='Ping.', limits=[Limit('api', rate='1/s')])(lambda: 'pong')\n"
    )
    servers = {"TOOLFLEET_DATABASE_URL": ledger, "TOOLFLEET_BROKER_URL": f"redis+socket://{tmp_path}/absent"}
    done = toolfleet("call", "ping", cwd=tmp_path, TOOLFLEET_APP="shop", PYTHONDONTWRITEBYTECODE=1, **servers)
    assert (done.returncode, done.stdout) == (0, "pong\n"), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["shop.py"]
