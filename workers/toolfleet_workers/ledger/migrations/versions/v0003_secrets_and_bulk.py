"""Nothing is kept from which an erased secret could be guessed, and a bulk call follows its unknown items."""

import json
import time

from alembic import op
from sqlalchemy import JSON, Column, Integer, text

revision = "0003"
down_revision = "0002"

_CLOSED = "SELECT id FROM toolfleet_turns WHERE closed_at IS NOT NULL"
_HAS_MASK = """COALESCE(masked, arguments) LIKE '%"**********"%'"""


def upgrade() -> None:
    op.add_column("toolfleet_calls", Column("unknown_items", Integer, nullable=False, server_default="0"))
    op.add_column("toolfleet_workers", Column("catalog", JSON(none_as_null=True)))
    on_sqlite = op.get_bind().dialect.name == "sqlite"
    if not on_sqlite:  # the ledger's transactions turn these off, and the statements below read whole tables
        for plan in ("seqscan", "hashjoin", "mergejoin"):
            op.execute(f"SET LOCAL enable_{plan} TO DEFAULT")
    _erase_digests(on_sqlite)
    _follow_items()


def _erase_digests(on_sqlite: bool) -> None:
    op.execute(
        f"""UPDATE toolfleet_calls SET arguments = masked, masked = NULL
        WHERE masked IS NOT NULL AND turn_id IN ({_CLOSED})"""
    )
    # Arguments that are purged, or never parsed, had secrets unless the tool's other calls show that it has none.
    without_secrets = f"""
        SELECT tool FROM toolfleet_calls WHERE arguments IS NOT NULL
        GROUP BY tool HAVING MAX(CASE WHEN {_HAS_MASK} THEN 1 ELSE 0 END) = 0"""
    op.execute(f"""
        UPDATE toolfleet_calls SET digest = '' WHERE masked IS NULL
        AND ({_HAS_MASK} OR (arguments IS NULL AND tool NOT IN ({without_secrets})))
        AND (state = 'rejected' OR turn_id IN ({_CLOSED}))""")
    # A bulk call may have passed its secret to a plain field of its items.
    op.execute(f"""
        UPDATE toolfleet_calls SET digest = '' WHERE turn_id IN ({_CLOSED} AND parent IN (
            SELECT identity || '-' || position FROM toolfleet_calls JOIN toolfleet_turns ON id = turn_id
            WHERE frozen IS NOT NULL AND (digest = '' OR masked IS NOT NULL)))""")
    terms = (
        "json_remove(terms, '$.resource', '$.scopes')"
        if on_sqlite
        else "CAST(CAST(terms AS jsonb) - 'resource' - 'scopes' AS json)"
    )
    op.execute(f"""
        UPDATE toolfleet_calls SET terms = {terms}, key = (
            SELECT held.key FROM toolfleet_keys AS held JOIN toolfleet_turns AS owner ON owner.identity = held.identity
            WHERE held.key = toolfleet_calls.key AND owner.id = toolfleet_calls.turn_id)
        WHERE digest = ''""")
    op.execute("""
        UPDATE toolfleet_turns SET fingerprint = ''
        WHERE id IN (SELECT turn_id FROM toolfleet_calls WHERE digest = '')""")
    op.execute("DELETE FROM toolfleet_strikes")  # counts of the last hour's failures, named by those digests
    op.execute("""
        DELETE FROM toolfleet_pages
        WHERE substr(ref, 1, 32) IN (SELECT identity FROM toolfleet_turns WHERE closed_at IS NOT NULL)""")
    found = f"{'instr' if on_sqlite else 'strpos'}(body, 'arguments')"
    op.execute(f"UPDATE toolfleet_bad_messages SET body = substr(body, 1, {found} - 1) WHERE {found} > 0")


def _follow_items() -> None:
    connection, now = op.get_bind(), time.time()
    # A worker of the version before cannot take this step, so while any is up it is put off until they have gone.
    serving = connection.execute(text("SELECT COUNT(*) FROM toolfleet_workers WHERE expires_at > :now"), {"now": now})
    due_at = now + 600 if serving.scalar() else 1.0
    in_doubt = text("""
        SELECT id, identity, fleet, tenant, position, queue, tool, output
        FROM toolfleet_calls JOIN toolfleet_turns ON id = turn_id
        WHERE frozen IS NOT NULL AND step IS NULL
        AND (state = 'unknown' OR (state = 'succeeded' AND output LIKE '%"OUTCOME_UNKNOWN"%'))""")
    follow = text("""
        UPDATE toolfleet_calls
        SET step = 'join', lane = :lane, due_at = :due_at, waits_for = :ref, unknown_items = :unknown
        WHERE turn_id = :id AND position = :position""")
    for call in connection.execute(in_doubt).all():
        summary = json.loads(call.output or "null")
        planned = {
            "lane": f"{call.fleet}|{call.queue}|{call.tool}|join|{call.tenant}",
            "ref": f"{call.identity}-{call.position}",
            "unknown": summary.get("unknown", 0) if isinstance(summary, dict) else 0,
        }
        connection.execute(follow, planned | {"due_at": due_at, "id": call.id, "position": call.position})
        connection.execute(text("UPDATE toolfleet_turns SET revision = revision + 1 WHERE id = :id"), {"id": call.id})
