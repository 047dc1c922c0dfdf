"""Tools that put what they are given into every place where the ledger keeps something."""

import contextlib
import subprocess
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

from typer.testing import CliRunner

from tests.support.ledger import dump
from tests.support.turns import call, one, run, submit
from toolfleet_contracts import Actor, Image
from toolfleet_workers import Budget, Context, Deferred, Limit, ToolError
from toolfleet_workers.cli.commands import app
from toolfleet_workers.ledger import encryption
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.personal_data import PersonalData
from toolfleet_workers.settings import TestSettings as Settings

PNG = b"\x89PNG\r\n\x1a\n"
BOSS = Actor(tenant="acme", id="boss", roles={"approver"})


def add_tools(fleet):
    seen = SimpleNamespace(paid=[], tokens=[], undone=[])
    budget = Budget("refunds", limit=100, window=None, per=["tenant", "{order}"], cost=lambda args: args.amount)
    one_each = Limit("orders", concurrency=1, per="{order}")

    @fleet.tool(description="Write.", secret=["pin"])
    def write(text: str, pin: str = ""):
        if text.endswith("!"):
            raise ToolError("NO", f"Not {text}")
        if text.endswith("?"):
            raise RuntimeError
        return [text * 100, pin, Image.from_bytes(PNG + text.encode(), "image/png")]

    write.undo(lambda ctx, args, output: seen.undone.append(output[0]))

    @fleet.tool(description="Check.")
    def checked(text: str):
        raise RuntimeError

    checked.read_back(lambda ctx, args: {"found": args.text})

    @fleet.tool(description="Pay.", key="{order}", resource="{order}", limits=[budget, one_each])
    def pay(order: str, amount: Decimal = Decimal(1)):
        seen.paid.append(order)
        return f"Paid {order}"

    @fleet.tool(description="Tip.", limits=[budget])
    def tip(order: str, amount: Decimal):
        return "Tipped"

    @fleet.tool(description="Ship.", resource="{order}")
    def ship(ctx: Context, order: str):
        ctx.progress(1, 2, f"Packing {order}")
        seen.tokens.append(ctx.completion_token)
        raise Deferred(job={"for": order}, within=3600, note=f"Booking {order}")

    @fleet.tool(description="Ask.", approval=True, editable=True)
    def ask(text: str):
        return text

    ask.preview(lambda ctx, args: f"About {args.text}")

    @fleet.tool(description="Look.", effect="read", cache=600)
    def look(text: str):
        return text

    @fleet.bulk(write, description="Write many.", approval=True)
    def write_all(text: str):
        yield [{"text": f"{text}."}, {"text": f"{text}!"}]

    return seen


def use_everything(client, seen, actor, mark, approver=BOSS, words=None, conversation="c"):
    """Ends a call of each kind. `mark` is in every payload, and `words` in all that the approver writes."""
    where, words = {"actor": actor, "conversation": conversation}, words or mark
    long = one(client, call("write", text=mark, pin="123456"), metadata={"mark": mark}, **where)
    assert client.call(long.ref, actor=actor).result.output[0] == mark * 100
    assert long.images[0].base64 == Image.from_bytes(PNG + mark.encode(), "image/png").base64
    run(client, call("write", text=f"{mark},"), call("write", text=f"{mark}!"), merge="all_or_nothing", **where)
    assert seen.undone[-1] == f"{mark}," * 100
    assert one(client, call("checked", text=mark), **where).output == {"found": mark}
    paid = one(client, call("pay", order=mark, amount="73.19"), **where, turn=f"paid-{actor.id}")
    assert [one(client, call("look", text=mark), **where).cached for _ in range(2)] == [False, True]
    assert one(client, call("nonesuch", text=mark), **where).status == "rejected"

    assert one(client, call("ship", order=mark), **where).status == "pending"
    assert client.complete(seen.tokens[-1], f"Shipped {mark}").result.output == f"Shipped {mark}"
    lost = one(client, call("write", text=f"{mark}?"), **where)
    client.resolve(lost.ref, approver=approver, succeeded=True, output=mark, note=words)

    edited, denied = (submit(client, call("ask", text=f"{mark}{n}"), **where) for n in (1, 2))
    client.approve(edited.result().results[0].ref, approver=approver, arguments={"text": f"{mark}3"}, reason=words)
    ref, repeat = denied.result().results[0].ref, submit(client, call("ask", text=f"{mark}2"), **where)
    assert repeat.result().results[0].duplicate
    client.deny(ref, approver=approver, reason=words)
    assert edited.result(until="decided").results[0].output == f"{mark}3"
    assert all(words in each.result(until="decided").results[0].message for each in (denied, repeat))

    bulk = submit(client, call("write_all", text=mark), **where)
    client.approve(bulk.result().results[0].ref, approver=approver, reason=words)
    assert bulk.result(until="decided").results[0].output["failures"]["NO"]["example"] == f"Not {mark}!"
    return SimpleNamespace(long=long.ref, paid=paid.ref, denied=ref, bulk=bulk.result().results[0].ref)


def cli(fleet_name, url, *words, keys=None):
    """Runs a command in this process, which is quicker than starting one."""
    variables = {"TOOLFLEET_DATABASE_URL": url, "TOOLFLEET_ENCRYPTION_KEYS": keys, "COLUMNS": "200"}
    return CliRunner().invoke(app, [*words, "--fleet", fleet_name], env=variables)


def stored(url):
    """Every row as text, and for SQLite also every byte of its files."""
    path = Path(url.removeprefix("sqlite:///"))
    files = path.parent.glob(f"{path.name}*") if url.startswith("sqlite") else ()
    # Closing a file drops this process's locks on it, so another process reads them.
    read = subprocess.run(["cat", "/dev/null", *files], capture_output=True, check=True).stdout
    return dump(url) + read.decode(errors="replace")


@contextlib.contextmanager
def opened(url, fleet, keys=None):
    with contextlib.closing(Database(url)) as database:
        encryption.use_keys(database, fleet.name, Settings(encryption_keys=keys).keyring)
        yield database


@contextlib.contextmanager
def personal_data(url, fleet, keys=None):
    with opened(url, fleet, keys) as database:
        yield PersonalData(database, fleet.registry, Settings(encryption_keys=keys), Caller.operating("officer"))
