"""The results that later ones have replaced, and an index of contradicted calls and of undos in doubt."""

from alembic import op
from sqlalchemy import Column, Text, text

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("toolfleet_calls", Column("earlier_results", Text))
    where = text("(contradicted OR undo = 'unknown')")
    op.create_index(
        "toolfleet_calls_to_check",
        "toolfleet_calls",
        ["turn_id", "position"],
        postgresql_where=where,
        sqlite_where=where,
    )
