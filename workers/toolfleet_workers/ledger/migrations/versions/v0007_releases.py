"""Workers publish their releases, and a turn can wait for another team to admit some of its calls."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Text

revision = "0007"
down_revision = "0006"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "toolfleet_releases",
        Column("fleet", Name, primary_key=True),
        Column("digest", Name, primary_key=True),
        Column("named", Text),
        Column("app", Text, nullable=False),
        Column("lasting", Boolean, nullable=False),
        Column("tools", JSON, nullable=False),
        Column("kept", JSON, nullable=False),
        Column("team", Text, nullable=False),
        Column("started_at", Double, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.add_column("toolfleet_workers", Column("release", Name))
    op.add_column("toolfleet_turns", Column("admitting", Boolean))
