"""Calls that are not yet due are parked, queues take turns under a limit, and embedded workers share their rates."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text, text

revision = "0004"
down_revision = "0003"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("toolfleet_turns", Column("weight", Integer, nullable=False, server_default="1"))
    op.add_column("toolfleet_calls", Column("parked_in", Name))
    # Every waiting call starts out parked. A worker releases those that are due.
    op.execute("""
        UPDATE toolfleet_calls SET parked_in = (SELECT fleet FROM toolfleet_turns WHERE id = turn_id)
        WHERE due_at IS NOT NULL""")
    op.execute("""
        CREATE INDEX toolfleet_calls_placed ON toolfleet_calls (coalesce(parked_in, lane), due_at, turn_id, position)
        WHERE due_at IS NOT NULL""")
    waiting = text("waits_for IS NOT NULL")
    columns = ["waits_for", "tool", "turn_id", "position"]
    op.create_index(
        "toolfleet_calls_in_line", "toolfleet_calls", columns, postgresql_where=waiting, sqlite_where=waiting
    )
    op.drop_index("toolfleet_calls_waiting", "toolfleet_calls")
    op.create_table(
        "toolfleet_limit_requests",
        Column("name", Name, primary_key=True),
        Column("queue", Name, primary_key=True),
        Column("since", Double, nullable=False),
        Column("until", Double, nullable=False),
    )
    op.create_table(
        "toolfleet_rates", Column("name", Name, primary_key=True), Column("idle_at", Double, nullable=False)
    )
