"""What `call` and `dev` share: a worker that reaches none of the fleet's servers, and who acts in it."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle.approval import DEFAULT_ROLE

if TYPE_CHECKING:
    from toolfleet_workers.hosting.testing import EmbeddedForTests

Tenant = Annotated[str, typer.Option(help="The actor's tenant.")]
ActorId = Annotated[str, typer.Option("--actor", help="The actor's id.")]
DEVELOPER = "dev"


def local_worker(fleet: Fleet, database_url: str | None = None) -> "EmbeddedForTests":
    """It has the settings that a real worker would have, such as its back-off, but for those that name a server."""
    settings: dict[str, Any] = {name: value for name, value in fleet.settings() if not name.endswith(("_url", "_dsn"))}
    settings.update(database_url=database_url, log_exception_text=True)
    settings.update(refuse_broker_approvals=False)  # its broker is in this process, and `call` approves over it
    return fleet.testing(**settings)


def approver_for(fleet: Fleet, actor: str) -> tuple[str, list[str]]:
    """Returns the id and the roles of someone who may decide on any of this actor's calls."""
    roles = {role for tool in fleet.tools.values() for role in tool.options.approvers or ()}
    return "approver" if actor != "approver" else "second-approver", sorted({DEFAULT_ROLE, *roles})
