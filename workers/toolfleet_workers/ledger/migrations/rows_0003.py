"""The changes that migration 0003 makes to existing rows.

It removes everything from which an erased secret could be guessed, and makes each bulk call with unknown items wait for
those items to be resolved.

In a rolling upgrade, older workers go on writing old-style rows after the migration. The migration then leaves a marker
row in the notices table, and a worker makes the changes once the older workers have gone. This module is part of a
released migration, so what it does must never change.
"""

import json

from sqlalchemy import Connection, select, text

from toolfleet_workers.ledger.sql import Clock

_CLOSED = "SELECT id FROM toolfleet_turns WHERE closed_at IS NOT NULL"
_HAS_MASK = """COALESCE(masked, arguments) LIKE '%"**********"%'"""
_NOTE = "toolfleet_notices WHERE fleet = '' AND kind = 'schema 0003'"


def change_now_or_later(connection: Connection) -> None:
    if _older_workers_are_up(connection):
        columns = "fleet, kind, ref, created_at, due_at, tries"
        connection.execute(text(f"INSERT INTO toolfleet_notices ({columns}) VALUES ('', 'schema 0003', '', 0, 0, 0)"))
    else:
        _change(connection)


def change_if_due(connection: Connection) -> bool:
    """Make the deferred changes if no older worker is up, and return whether they are still to be made.

    The connection must be in a transaction.
    """
    if not connection.execute(text(f"SELECT 1 FROM {_NOTE}")).first():
        return False
    if _older_workers_are_up(connection):
        return True
    if connection.execute(text(f"DELETE FROM {_NOTE}")).rowcount:
        _change(connection)
    return False


def _older_workers_are_up(connection: Connection) -> bool:
    older = text("SELECT 1 FROM toolfleet_workers WHERE catalog IS NULL AND expires_at > :now")
    return connection.execute(older, {"now": connection.execute(select(Clock())).scalar_one()}).first() is not None


def _change(connection: Connection) -> None:
    on_sqlite = connection.dialect.name == "sqlite"
    if not on_sqlite:  # the ledger turns these plans off, but the statements below read whole tables
        for plan in ("seqscan", "hashjoin", "mergejoin"):
            connection.execute(text(f"SET LOCAL enable_{plan} TO DEFAULT"))
    _follow_items(connection)
    _erase_digests(connection, on_sqlite)


def _erase_digests(connection: Connection, on_sqlite: bool) -> None:
    def execute(statement: str) -> None:
        connection.execute(text(statement))

    execute(
        f"""UPDATE toolfleet_calls SET arguments = masked, masked = NULL
        WHERE masked IS NOT NULL AND turn_id IN ({_CLOSED})"""
    )
    # Assume that purged or unparsed arguments had secrets, unless the tool's other calls show that it has none.
    without_secrets = f"""
        SELECT tool FROM toolfleet_calls WHERE arguments IS NOT NULL
        GROUP BY tool HAVING MAX(CASE WHEN {_HAS_MASK} THEN 1 ELSE 0 END) = 0"""
    execute(f"""
        UPDATE toolfleet_calls SET digest = '' WHERE masked IS NULL
        AND ({_HAS_MASK} OR (arguments IS NULL AND tool NOT IN ({without_secrets})))
        AND (state = 'rejected' OR turn_id IN ({_CLOSED}))""")
    # A bulk call may have passed its secret to a plain field of its items.
    execute(f"""
        UPDATE toolfleet_calls SET digest = '' WHERE turn_id IN ({_CLOSED} AND parent IN (
            SELECT identity || '-' || position FROM toolfleet_calls JOIN toolfleet_turns ON id = turn_id
            WHERE frozen IS NOT NULL AND (digest = '' OR masked IS NOT NULL)))""")
    terms = (
        "json_remove(terms, '$.resource', '$.scopes')"
        if on_sqlite
        else "CAST(CAST(terms AS jsonb) - 'resource' - 'scopes' AS json)"
    )
    execute(f"""
        UPDATE toolfleet_calls SET terms = {terms}, key = (
            SELECT held.key FROM toolfleet_keys AS held JOIN toolfleet_turns AS owner ON owner.identity = held.identity
            WHERE held.key = toolfleet_calls.key AND owner.id = toolfleet_calls.turn_id)
        WHERE digest = ''""")
    execute("""
        UPDATE toolfleet_turns SET fingerprint = ''
        WHERE id IN (SELECT turn_id FROM toolfleet_calls WHERE digest = '')""")
    execute("DELETE FROM toolfleet_strikes")  # counts of the last hour's failures, named by those digests
    execute("""
        DELETE FROM toolfleet_pages
        WHERE substr(ref, 1, 32) IN (SELECT identity FROM toolfleet_turns WHERE closed_at IS NOT NULL)""")
    found = f"{'instr' if on_sqlite else 'strpos'}(body, 'arguments')"
    execute(f"UPDATE toolfleet_bad_messages SET body = substr(body, 1, {found} - 1) WHERE {found} > 0")


def _follow_items(connection: Connection) -> None:
    in_doubt = text("""
        SELECT id, identity, fleet, tenant, position, queue, tool, output, key
        FROM toolfleet_calls JOIN toolfleet_turns ON id = turn_id
        WHERE frozen IS NOT NULL AND step IS NULL
        AND (state = 'unknown' OR (state = 'succeeded' AND output LIKE '%"OUTCOME_UNKNOWN"%'))""")
    follow = text("""
        UPDATE toolfleet_calls
        SET step = 'join', lane = :lane, due_at = 1, waits_for = :ref, unknown_items = :unknown
        WHERE turn_id = :id AND position = :position""")
    hold = text("INSERT INTO toolfleet_keys (key, identity) VALUES (:key, :identity) ON CONFLICT DO NOTHING")
    for call in connection.execute(in_doubt).all():
        summary = json.loads(call.output or "null")
        planned = {
            "lane": f"{call.fleet}|{call.queue}|{call.tool}|join|{call.tenant}",
            "ref": f"{call.identity}-{call.position}",
            "unknown": summary.get("unknown", 0) if isinstance(summary, dict) else 0,
        }
        connection.execute(follow, planned | {"id": call.id, "position": call.position})
        connection.execute(text("UPDATE toolfleet_turns SET revision = revision + 1 WHERE id = :id"), {"id": call.id})
        if call.key:  # a call with unknown items holds its key, so that a repeat joins it
            connection.execute(hold, {"key": call.key, "identity": call.identity})
