"""A turn can carry the application's own data."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("toolfleet_turns", Column("metadata", Text))
