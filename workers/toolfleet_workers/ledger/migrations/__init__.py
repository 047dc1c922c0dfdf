"""The ledger's schema versions, kept by Alembic."""

import secrets
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import column, func, insert, inspect, select, table
from sqlalchemy.dialects import sqlite
from sqlalchemy.schema import CreateIndex, CreateTable

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.ledger import schema
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.migrations import rows_0003
from toolfleet_workers.ledger.tx import Tx

VERSION_TABLE = "toolfleet_schema"
#: Every revision in `versions/`, oldest first, listed here so that workers need not import Alembic. A test checks it.
REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007", "0008", "0009", "0010", "0011", "0012", "0013")

_LONGEST_MIGRATION = 3600
_MIGRATION_LOCK = 0x746F6F6C


def current(tx: Tx) -> str | None:
    if not inspect(tx.connection).has_table(VERSION_TABLE):
        return None
    return tx.run(select(table(VERSION_TABLE, column("version_num")))).scalar()


def require_current(database: Database, upgrade: bool = False) -> None:
    """Raise `ConfigurationError` unless the ledger's schema is current.

    With `upgrade`, migrate an older one instead.
    """
    with database.direct() as tx:
        found = _known(database, current(tx))
    if found and found != REVISIONS[-1] and upgrade:
        migrate(database)
    elif found != REVISIONS[-1]:
        state = f"is at schema {found}" if found else "has no toolfleet tables"
        raise ConfigurationError(f"The ledger at {database.location} {state}. Run `toolfleet migrate`.")


def migrate(database: Database) -> tuple[str | None, str]:
    """Upgrade the schema, and return the versions before and after.

    The upgrade is one transaction, and concurrent upgrades wait for each other.
    """
    with database.transaction() as tx:
        if not database.is_sqlite:
            tx.run(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        before = _known(database, current(tx))
        if before is None and database.is_sqlite:
            _create(tx)
        elif before != REVISIONS[-1]:
            from alembic import command

            _require_create(database, tx)
            command.upgrade(alembic_config(tx), "head")
    return before, REVISIONS[-1]


def finish(database: Database) -> bool:
    """Make the row changes that a migration deferred while older workers were up. Returns whether any remain."""
    with database.transaction(patience=_LONGEST_MIGRATION) as tx:
        return rows_0003.change_if_due(tx.connection)


def alembic_config(tx: Tx) -> Any:
    from alembic.config import Config

    config = Config(attributes={"connection": tx.connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def _create(tx: Tx) -> None:
    """Makes a new SQLite ledger as the migrations would, in much less time. A test compares the two.

    A row that a migration adds to every ledger must be added here too.
    """
    for statement in _declared_schema():
        tx.connection.exec_driver_sql(statement)
    tx.run(insert(table(VERSION_TABLE, column("version_num"))), version_num=REVISIONS[-1])
    for name in ("completion", "approval"):
        tx.run(insert(schema.secrets), name=name, value=secrets.token_hex(32))


@cache
def _declared_schema() -> list[str]:
    statements = [f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32) NOT NULL PRIMARY KEY)"]
    for each in schema.metadata.sorted_tables:
        indexes = sorted(each.indexes, key=lambda index: str(index.name))
        parts: list[Any] = [CreateTable(each), *map(CreateIndex, indexes)]
        statements += [str(part.compile(dialect=sqlite.dialect())) for part in parts]
    return statements


def _require_create(database: Database, tx: Tx) -> None:
    if database.is_sqlite:
        return
    place = func.current_schema()
    user, name, may = tx.run(select(func.current_user(), place, func.has_schema_privilege(place, "CREATE"))).one()
    if not may:
        raise ConfigurationError(
            f"The user {user} may not create tables in the ledger at {database.location}. "
            f"Run `GRANT USAGE, CREATE ON SCHEMA {name or 'public'} TO {user}`, or migrate as a user who may."
        )


def _known(database: Database, version: str | None) -> str | None:
    if version is not None and version not in REVISIONS:
        raise ConfigurationError(
            f"The ledger at {database.location} is at schema {version}, which this version of toolfleet "
            f"does not know; its newest is {REVISIONS[-1]}. Upgrade toolfleet."
        )
    return version
