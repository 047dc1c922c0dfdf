"""Budgets, breakers, priorities, operators' controls, and arguments that approvers have edited."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, Text, text

revision = "0009"
down_revision = "0008"

Name = Text().with_variant(Text(collation="C"), "postgresql")
Serial = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.add_column("toolfleet_calls", Column("priority", Integer, nullable=False, server_default="0"))
    op.add_column("toolfleet_calls", Column("versions", Text))
    by_priority = ["lane", text("coalesce(waits_for, '')"), text("priority DESC"), "turn_id", "position"]
    for name, columns, where in (
        ("toolfleet_calls_by_priority", by_priority, text("due_at IS NOT NULL")),
        ("toolfleet_calls_with_priority", ["lane"], text("due_at IS NOT NULL AND priority <> 0")),
    ):
        op.create_index(name, "toolfleet_calls", columns, postgresql_where=where, sqlite_where=where)  # type: ignore[arg-type]
    op.create_table(
        "toolfleet_budgets",
        Column("name", Name, primary_key=True),
        Column("spent", Text, nullable=False),
        Column("cap", Text, nullable=False),
        Column("renews_at", Double, index=True),
    )
    op.create_table(
        "toolfleet_breakers",
        Column("name", Name, primary_key=True),
        Column("failures", Integer, nullable=False),
        Column("until", Double),
        Column("probe", Text),
        Column("changed_at", Double, nullable=False, index=True),
    )
    op.create_table(
        "toolfleet_operations",
        Column("id", Serial, primary_key=True),
        Column("fleet", Name, nullable=False),
        Column("at", Double, nullable=False),
        Column("person", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("detail", JSON, nullable=False),
    )
    op.create_index("toolfleet_operations_of_fleet", "toolfleet_operations", ["fleet", "id"])
    op.create_table(
        "toolfleet_controls",
        *(Column(name, Name, primary_key=True) for name in ("fleet", "kind", "subject", "tenant", "actor")),
        Column("operation", BigInteger, nullable=False),
        Column("rate", Text),
        Column("concurrency", Integer),
    )
