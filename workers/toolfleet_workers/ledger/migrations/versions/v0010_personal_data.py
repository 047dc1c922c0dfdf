"""Erasure, turns of which only the identity is kept, tools' own retention, and workers' encryption keys."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Text, Uuid, text

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("toolfleet_turns", Column("purge_at", Double))
    op.add_column("toolfleet_turns", Column("erasing", JSON))
    op.add_column("toolfleet_workers", Column("first_key", Text))
    for name, columns, where in (
        ("toolfleet_turns_to_purge_early", ["fleet", "purge_at"], text("purge_at IS NOT NULL")),
        ("toolfleet_turns_to_forget", ["fleet", "created_at"], text("purged")),
        ("toolfleet_turns_to_erase", ["fleet", "id"], text("erasing IS NOT NULL")),
    ):
        op.create_index(name, "toolfleet_turns", columns, postgresql_where=where, sqlite_where=where)
    op.create_table(
        "toolfleet_forgotten", Column("identity", Uuid(as_uuid=False), primary_key=True), sqlite_with_rowid=False
    )
