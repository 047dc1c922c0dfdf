"""Nothing is kept from which an erased secret could be guessed, and a bulk call follows its unknown items."""

from alembic import op
from sqlalchemy import JSON, Column, Integer

from toolfleet_workers.ledger.migrations import rows_0003

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("toolfleet_calls", Column("unknown_items", Integer, nullable=False, server_default="0"))
    op.add_column("toolfleet_workers", Column("catalog", JSON(none_as_null=True)))
    rows_0003.change_now_or_later(op.get_bind())
