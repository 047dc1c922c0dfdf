"""Calls can be deferred and can report their progress."""

import secrets

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, Text, text

revision = "0005"
down_revision = "0004"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("toolfleet_calls", Column("contradicted", Boolean))
    op.add_column("toolfleet_calls", Column("deferral", JSON(none_as_null=True)))
    op.add_column("toolfleet_calls", Column("job", Text))
    for name, table, where, columns in [
        ("calls_pending", "calls", text("state = 'pending'"), ["turn_id", "position"]),
        ("holds_of_workers", "holds", text("worker <> ''"), ["worker"]),
    ]:
        op.create_index(f"toolfleet_{name}", f"toolfleet_{table}", columns, postgresql_where=where, sqlite_where=where)
    op.create_table(
        "toolfleet_progress",
        Column("turn_id", BigInteger, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("revision", Integer, nullable=False),
        Column("at", Double, nullable=False),
        Column("body", Text, nullable=False),
    )
    keys = op.create_table(
        "toolfleet_secrets", Column("name", Name, primary_key=True), Column("value", Text, nullable=False)
    )
    op.bulk_insert(keys, [{"name": "completion", "value": secrets.token_hex(32)}])
