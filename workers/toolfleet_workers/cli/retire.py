"""`toolfleet retire`."""

from typing import Annotated

import typer

from toolfleet_workers.cli.common import FleetName, Ledger, OptionalApp, fleet_without_tools, open_ledger, out, plain
from toolfleet_workers.ledger import releases
from toolfleet_workers.lifecycle.deploys import REFUSE_AFTER


def retire(
    tools: Annotated[list[str], typer.Argument(help="The tools, by the names that models see.")],
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
) -> None:
    """Stop listing tools that no worker has any more, and refuse the calls that wait for them."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.transaction() as tx:
        releases.retire(tx, fleet.name, tools)
    done = f"Retired {', '.join(tools)}. Their waiting calls are refused in about {REFUSE_AFTER:g} seconds."
    out.print(plain(done), soft_wrap=True)
