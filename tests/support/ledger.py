"""Looking into a ledger, and changing it as the command line does."""

import contextlib
import json

from sqlalchemy import select

from tests.support.turns import BOSS
from toolfleet_workers.ledger import schema
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.service import commands
from toolfleet_workers.service.caller import Caller


def dump(url):
    """Every row of every table, as text."""
    with contextlib.closing(Database(url)) as database, database.direct() as tx:
        rows = [list(row) for table in schema.metadata.sorted_tables for row in tx.run(select(table))]
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def resolve(url, fleet, ref, happened, output=None, note="", person=BOSS):
    change = commands.resolve(Caller.operator(person.id, person.roles), ref, happened, output, note)
    with contextlib.closing(Database(url)) as database:
        return commands.run_outside_worker(database, fleet.registry, fleet.settings(), change)
