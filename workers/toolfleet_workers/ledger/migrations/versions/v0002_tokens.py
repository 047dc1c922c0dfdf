"""Tokens and console sessions."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Text

revision = "0002"
down_revision = "0001"

Json = JSON(none_as_null=True)
Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "toolfleet_tokens",
        Column("id", Name, primary_key=True),
        Column("digest", Name, nullable=False, unique=True),
        Column("fleet", Name, nullable=False),
        Column("holder", Text, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("tenants", Json),
        Column("roles", Json, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double),
        Column("revoked_at", Double),
    )
    op.create_table(
        "toolfleet_sessions",
        Column("digest", Name, primary_key=True),
        Column("token_id", Name, nullable=False),
        Column("expires_at", Double, nullable=False, index=True),
    )
