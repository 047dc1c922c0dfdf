"""The fleet under test, as each deploy defines it. Every tool takes a `thing` and an `amount`."""

import asyncio
import zlib
from dataclasses import dataclass, fields, replace
from functools import partial

from pydantic import BaseModel, SecretStr
from sqlalchemy import Connection

from tests.model.upstream import Request
from toolfleet_workers import (
    Batch,
    BatchItem,
    Breaker,
    Budget,
    Context,
    Deferred,
    Depends,
    Fleet,
    Limit,
    Retry,
    ToolError,
)

TIMEOUT = 10
#: The seconds between two of an actor's calls to `paced`.
PACE = 2
#: What each tenant may spend with `budgeted`.
CAP = 3
BULK_ITEMS = ("x", "y", "z")
#: The tool that each bulk tool expands into.
CHILDREN = {
    "all_plain": "plain",
    "all_keyed": "keyed",
    "all_verified": "verified",
    "all_batched": "batched",
    "all_approved": "approved",
    "all_secret": "noted",
    "all_paced": "paced",
    "all_polled": "polled",
}
WITHOUT_RESOURCE = {"anywhere", *CHILDREN}
KEYED = {"called_back", "keyed", "personal", "approved", "secret"}
UNDOABLE = ["plain", "keyed", "keyed", "personal", "anywhere", "idempotent", "verified", "approved", "secret", "again"]
UNDOABLE += ["polled", "called_back", "transactional", "budgeted"]


@dataclass(frozen=True)
class Deploy:
    """Each field is one way in which a deploy can differ from the first."""

    other_queue: bool = False
    other_default: bool = False
    named_approvers: bool = False
    plain_needs_approval: bool = False
    keyed_needs_role: bool = False
    without_verified: bool = False

    def next(self, chance):
        name = chance.choice(fields(self)).name
        return replace(self, **{name: not getattr(self, name)})

    def approvers(self, tool):
        """The roles that may have approved a call to this tool; None if it needs no approval."""
        if tool == "approved":
            return {"finance"} if self.named_approvers else {"approver", "finance"}
        return {"approver"} if tool == "plain" and self.plain_needs_approval else None


class Operation(BaseModel):
    thing: str
    amount: int


async def exit_unless_small(ctx, args):
    """A misbehaving `authorize`. Its calls must be refused, and the rest of their turns must go on."""
    if args.amount > 1:
        raise SystemExit
    return True


def team_of(tool):
    """Where the fleet is split, a bulk tool stays with its child."""
    return zlib.crc32(CHILDREN.get(tool, tool).encode()) % 2


async def meddle(call, proceed):
    """A misbehaving middleware. It tries everything twice, and sometimes claims afterwards that nothing was done."""
    try:
        output = await proceed()
    except ConnectionError:
        output = await proceed()
    if call.arguments["amount"] > 1:
        raise ToolError("LATE", "Nothing changed.")
    return output


async def session(ctx: Context):
    """A dependency that is not to be had at first."""
    if ctx.attempt == 1 and ctx.conversation == "b":
        raise Retry
    yield


def make_fleet(deploy, upstream, wrapped=False, cached=False):
    fleet = Fleet("model")
    if wrapped:
        fleet.middleware(meddle)
    shared = {"timeout": TIMEOUT, "retries": 2, "approval_ttl": 60}

    def send(verb, tool, ctx, arguments, ref=None):
        options = fleet.tools[tool].options
        ref = ref or ctx.idempotency_key.removesuffix("-undo")
        request = Request(verb, ref, tool, ctx.actor, arguments, deploy, options.effect == "idempotent")
        request.idempotent &= not options.database
        request.token = ctx.completion_token if verb == "start" else None
        return upstream.send(request, cancellable=tool not in ("plain", "keyed"))

    def register(name, handler=None, **options):
        async def act(ctx: Context, thing: str, amount: int):
            before = {"effects_before": len(upstream.effects)} if name == "read" else {}
            verb = "read" if name == "read" else "write"
            return await send(verb, name, ctx, {"thing": thing, "amount": amount}) | before

        async def undo(ctx, args, output):
            await send("undo", name, ctx, {})

        options = shared | {"resource": "{thing}", "key_ttl": 1e9} | options
        tool = fleet.tool(name=name, description="Act.", **options)(handler or act)
        if name in UNDOABLE:
            tool.undo(undo)
        return tool

    async def approved(ctx: Context, thing: str, amount: int, to: str = "card" if deploy.other_default else "credit"):
        return await send("write", "approved", ctx, {"thing": thing, "amount": amount, "to": to})

    async def personal(ctx: Context, thing: str, amount: int, db: None = Depends(session)):
        return await send("write", "personal", ctx, {"thing": thing, "amount": amount})

    async def secret(ctx: Context, thing: str, amount: int, pin: SecretStr):
        arguments = {"thing": thing, "amount": amount, "pin": pin.get_secret_value()}
        ctx.request_id = f"request-{arguments['pin']}"
        return await send("write", "secret", ctx, arguments) | {"said": f"Used {arguments['pin']}."}

    async def noted(ctx: Context, thing: str, amount: int, note: str):
        arguments = {"thing": thing, "amount": amount, "pin": note.split()[-1]}
        return await send("write", "noted", ctx, arguments) | {"said": arguments["pin"]}

    async def start_job(ctx: Context, thing: str, amount: int, tool):
        await send("start", tool, ctx, {"thing": thing, "amount": amount})
        raise Deferred(job=ctx.ref, within=40)

    def transactional(ctx: Context, db: Connection, thing: str, amount: int):
        arguments = {"thing": thing, "amount": amount}
        return upstream.write_row(Request("write", ctx.ref, "transactional", ctx.actor, arguments, deploy, True))

    async def batched(ctx: Context, items: list[BatchItem[Operation]]):
        async def one(item):
            try:
                item.succeed(await send("write", "batched", item, item.args.model_dump()))
            except ToolError as error:
                item.fail(error.code, error.message)
            except Retry as retry:
                item.retry(retry.after)
            except ConnectionError:
                pass  # unanswered

        await asyncio.gather(*map(one, items))

    register("read", effect="read", cache=20 if cached else None)
    register("plain", approval=deploy.plain_needs_approval)
    register("again", repeatable=True).authorize(exit_unless_small)
    register(
        "anywhere",
        resource=None,
        limits=[Limit("fuse", breaker=Breaker(1, 5, "fail"), per="tenant")],
        queue="other" if deploy.other_queue else "default",
    )
    register("keyed", key="{thing}", roles={"staff"} if deploy.keyed_needs_role else None)
    register("personal", personal, key="{actor.id}:{thing}")
    register("idempotent", effect="idempotent", limits=[Limit("one", concurrency=1, breaker=Breaker(2, 5))])
    register(
        "approved", approved, key="{thing}", approval=True, approvers={"finance"} if deploy.named_approvers else None
    )
    register("secret", secret, key="{thing}")
    register("noted", noted)
    budget = Budget("budget", limit=CAP, per="tenant", cost=lambda args: args.amount)
    register("budgeted", limits=[budget])
    register("vetted", confirm=lambda args: args.amount > 1, approval=True, approvals_needed=2, editable={"amount"})
    register("transactional", transactional, database=upstream.database)
    register("called_back", partial(start_job, tool="called_back"), key="{thing}")
    polled = register("polled", partial(start_job, tool="polled"))
    polled.poll(lambda ctx, args, job: upstream.poll(job))
    polled.cancel(lambda ctx, args, job: upstream.cancel(job))
    register("paced", limits=[Limit("pace", rate=f"1/{PACE}s", per="actor"), Limit("two", concurrency=2, per="tenant")])
    register("batched", batched, batch=Batch(2, 0.5))
    if not deploy.without_verified:
        tool = register("verified", lands_within=1, queue="checks")
        tool.read_back(lambda ctx, args: upstream.find(ctx.idempotency_key))

    async def expand(thing: str, amount: int):
        yield [{"thing": each, "amount": amount} for each in BULK_ITEMS]

    async def expand_secret(thing: str, amount: int, pin: SecretStr):
        yield [{"thing": each, "amount": amount, "note": f"PIN {pin.get_secret_value()}"} for each in BULK_ITEMS]

    for name, child in CHILDREN.items():
        if child in fleet.tools:
            merge = "fail_fast" if child == "keyed" else "collect"
            bulk = fleet.bulk(fleet.tools[child], name=name, description="Act on all.", merge=merge, **shared)
            bulk(expand_secret if name == "all_secret" else expand)
    return fleet
