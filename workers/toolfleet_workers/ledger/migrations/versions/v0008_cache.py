"""Identical reads can share a result."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0008"
down_revision = "0007"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "toolfleet_cache",
        Column("key", Name, primary_key=True),
        Column("ref", Name, nullable=False),
        Column("actor", Name, nullable=False, index=True),
        Column("subject", Name, nullable=False, index=True),
        Column("expires_at", Double, nullable=False, index=True),
    )
