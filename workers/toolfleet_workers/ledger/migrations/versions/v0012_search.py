"""The indexes for searching, and console sessions that were opened without a token."""

from alembic import op
from sqlalchemy import JSON, Column, Text, text

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    collation = ' COLLATE "C"' if op.get_bind().dialect.name == "postgresql" else ""
    op.create_index("toolfleet_turns_of_tenant", "toolfleet_turns", ["tenant", "created_at"])
    for name, column in (("conversation", "conversation"), ("actor", "actor_id")):
        folded = text(f"lower(trim({column})){collation}")
        op.create_index(f"toolfleet_turns_of_{name}", "toolfleet_turns", [folded, "created_at"])
    for name, columns, where in (
        ("toolfleet_calls_by_request_id", [text(f"lower(trim(request_id)){collation}")], "request_id IS NOT NULL"),
        ("toolfleet_calls_bulk", [text("turn_id"), text("position")], "frozen IS NOT NULL"),
    ):
        op.create_index(name, "toolfleet_calls", columns, postgresql_where=text(where), sqlite_where=text(where))
    op.add_column("toolfleet_sessions", Column("fleet", Text))
    op.add_column("toolfleet_sessions", Column("holder", Text))
    op.add_column("toolfleet_sessions", Column("rights", JSON))
