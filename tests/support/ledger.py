"""Looking into a ledger, and changing it as the command line does."""

import contextlib
import json

from sqlalchemy import select

from tests.support.turns import BOSS
from toolfleet_workers.ledger import schema
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.scheduling.operations import carry_out, on_call
from toolfleet_workers.server.resolving import resolution


def dump(url):
    """Every row of every table, as text."""
    with contextlib.closing(Database(url)) as database, database.direct() as tx:
        rows = [list(row) for table in schema.metadata.sorted_tables for row in tx.run(select(table))]
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def resolve(url, fleet, ref, happened, output=None, note="", person=BOSS):
    change = resolution(fleet, fleet.settings(), person.id, person.roles, happened, output, note)
    with contextlib.closing(Database(url)) as database:
        return carry_out(database, fleet, fleet.settings(), on_call(ref, None, change, lambda view: view))
