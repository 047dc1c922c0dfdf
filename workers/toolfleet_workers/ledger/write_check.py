"""Finding out whether a worker could write to the ledger."""

import secrets

from sqlalchemy import delete, false, func, insert, select, update

from toolfleet_workers.ledger import leases
from toolfleet_workers.ledger.schema import metadata
from toolfleet_workers.ledger.tx import Tx


def write_nothing(tx: Tx, fleet: str) -> None:
    """Uses each right that a worker needs, in a transaction that has something to commit and leaves no row changed."""
    for table in metadata.sorted_tables:
        columns = {column: column for column in table.columns}
        tx.run(insert(table).from_select(list(columns), select(table).where(false())))
        tx.run(update(table).where(false()).values(columns))
        tx.run(delete(table).where(false()))
        if table.autoincrement_column is not None and tx.connection.dialect.name == "postgresql":
            tx.run(select(func.nextval(func.pg_get_serial_sequence(table.name, table.autoincrement_column.name))))
    peer = leases.Peer(f"{fleet}|doctor-{secrets.token_hex(8)}", [], [])
    leases.register(tx, fleet, peer, "doctor", concurrency=0, seconds=0, draining=True)
    leases.resign(tx, peer.id)
