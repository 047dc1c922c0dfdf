"""Tokens' bounds and rates, reply queues that are read over HTTP, and the key that signs approvals."""

import secrets

from alembic import op
from sqlalchemy import JSON, Column, Text, column, table, text

revision = "0011"
down_revision = "0010"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("toolfleet_tokens", Column("actor_roles", JSON(none_as_null=True)))
    op.add_column("toolfleet_tokens", Column("rate", Text))
    op.add_column("toolfleet_notices", Column("tenant_digest", Name))
    kept, of_controls = text("tenant_digest IS NOT NULL"), text("action NOT IN ('create_token', 'revoke_token')")
    for name, on, columns, where in (
        ("notices_kept", "notices", ["fleet", "queue", "due_at"], kept),
        ("notices_kept_by_tenant", "notices", ["fleet", "queue", "tenant_digest", "due_at"], kept),
        ("operations_of_controls", "operations", ["fleet", "id"], of_controls),
    ):
        op.create_index(f"toolfleet_{name}", f"toolfleet_{on}", columns, postgresql_where=where, sqlite_where=where)
    keys = table("toolfleet_secrets", column("name"), column("value"))
    op.bulk_insert(keys, [{"name": "approval", "value": secrets.token_hex(32)}])
