"""`toolfleet call`: one call, through the real admission and hooks, on a ledger that is then thrown away."""

import contextlib
import difflib
import json
import secrets
import sys
from typing import Annotated, Any

import typer

from toolfleet_contracts import Actor, Call, Code, ConfigurationError, InvalidRequest, Result, State
from toolfleet_contracts.states import UNDECIDED
from toolfleet_producers import Client
from toolfleet_workers.cli import common
from toolfleet_workers.cli.acting import Roles, actor_of
from toolfleet_workers.cli.common import App, Exit, err, plain
from toolfleet_workers.cli.trying import DEVELOPER, ActorId, Tenant, approver_for, local_worker
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.tools.tool import Tool


def call(
    app: App,
    name: Annotated[str, typer.Argument(help="The tool's name.")],
    arguments: Annotated[str, typer.Argument(help="A JSON object, or - to read it from standard input.")] = "{}",
    tenant: Tenant = DEVELOPER,
    actor: ActorId = DEVELOPER,
    role: Roles = None,
    approve: Annotated[bool, typer.Option("--approve", help="Confirm and approve the call, if it needs that.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Run the checks and the preview, and no write.")] = False,
    metadata: Annotated[str | None, typer.Option(help="A JSON object, for ctx.metadata.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field of the result.")] = False,
) -> None:
    """Try one tool, and print what the model would get. The tool really runs; no broker or ledger is touched."""
    common.start_logging()
    user, given = actor_of(tenant, actor, role), _object_of(metadata)
    fleet = common.load_fleet(app)
    tool = _find(fleet, name)
    proposed = Call(tool.name, sys.stdin.read() if arguments == "-" else arguments)
    with contextlib.redirect_stdout(sys.stderr), local_worker(fleet) as client:  # what tools print is not the result
        try:
            # The turn's name is new each time, since an upstream may remember the idempotency key that comes from it.
            handle = client.submit(
                [proposed], actor=user, conversation="call", turn=secrets.token_hex(), dry_run=dry_run, metadata=given
            )
        except InvalidRequest as error:
            raise ConfigurationError(str(error)) from None
        (result,) = handle.result().results
        if result.status is State.PENDING_APPROVAL:
            _say("An approver would see", client.call(result.ref, actor=user).preview)
            if approve:
                _approve(client, fleet, user, result.ref)
                (result,) = handle.result().results
        if result.status is State.PENDING and "poll" in (tool.bulk.child if tool.bulk else tool).hooks:
            _say("Polling", "the call is pending. Ctrl-C stops waiting.")
            (result,) = handle.result(until="decided").results
    _show(result, as_json)
    if hint := _hint(result, tool, user):
        _say("Hint", hint)
    raise typer.Exit(_exit_status(result))


def _object_of(metadata: str | None) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if metadata is None:
            return None
        if isinstance(parsed := json.loads(metadata), dict):
            return parsed
    raise ConfigurationError('--metadata is a JSON object, such as {"locale": "nb"}.')


def _find(fleet: Fleet, name: str) -> Tool[..., Any]:
    if tool := fleet.registry.find(name):
        return tool
    nearest = ", ".join(difflib.get_close_matches(name, fleet.tools, n=5, cutoff=0))
    raise ConfigurationError(f"The fleet {fleet.name} has no tool {name!r}." + (nearest and f" Nearest: {nearest}."))


def _approve(client: Client, fleet: Fleet, user: Actor, ref: str) -> None:
    id, roles = approver_for(fleet, user.id)
    asked = client.call(ref, actor=user)
    if asked.waiting and asked.waiting.reason == "confirmation":
        client.confirm(ref, actor=user)
    for number in range(asked.approvals_needed):
        client.approve(ref, approver=Actor(tenant=user.tenant, id=f"{id}{number or ''}", roles=frozenset(roles)))


def _show(result: Result, as_json: bool) -> None:
    if as_json:
        common.print_json(result.to_dict())
        return
    err.print(common.status(result.status))
    if not sys.stdout.isatty():
        print(result.text())
        return
    for line in result.text().split("\n"):
        common.out.print(plain(line), soft_wrap=True)


def _hint(result: Result, tool: Tool[..., Any], user: Actor) -> str | None:
    if not tool.visible_to(user):
        needed = {*tool.role_sets, *(tool.bulk.child.role_sets if tool.bulk else ())}
        lacking = sorted(" or ".join(sorted(roles)) for roles in needed if roles.isdisjoint(user.roles))
        return f"The tool is hidden from this actor. Give --role {', and --role '.join(lacking)}."
    if result.status is State.PENDING_APPROVAL:
        return "Nothing has run, and the request is not kept. Give --approve to run it."
    if result.status is State.PENDING:
        return "The work has started, and no completion can reach this call. `toolfleet dev` can take one."
    return None


def _exit_status(result: Result) -> Exit:
    if result.status is State.UNKNOWN or result.status in UNDECIDED or result.contradicted:
        return Exit.CALLS_OPEN
    return Exit.OK if result.ok or result.code == Code.DRY_RUN else Exit.CALLS_FAILED


def _say(label: str, text: str | None) -> None:
    if text:
        err.print(plain(f"{label}: {text}"), soft_wrap=True)
