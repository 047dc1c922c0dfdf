"""The tables. Times are seconds since the epoch on the database's clock; payloads are JSON text."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TextClause,
    Uuid,
    text,
)

from toolfleet_workers.ledger.sql import Folded

metadata = MetaData()

Json = JSON(none_as_null=True)
Serial = BigInteger().with_variant(Integer, "sqlite")
#: Text that is compared byte by byte, which is faster than a locale's order and the same on both databases.
Name = Text().with_variant(Text(collation="C"), "postgresql")


def _partial(name: str, where: str, *columns: str | TextClause | Folded) -> Index:
    """Return a partial index that covers only live work, so that it does not grow with history."""
    return Index(f"toolfleet_{name}", *columns, postgresql_where=text(where), sqlite_where=text(where))


# `lifecycle.records` and `lifecycle.call_fields` explain the columns of these two tables.
turns = Table(
    "toolfleet_turns",
    metadata,
    Column("id", Serial, primary_key=True),
    # A turn is recorded once, however often it is sent.
    Column("identity", Name, nullable=False, unique=True),
    Column("fleet", Name, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("turn", Text, nullable=False),
    Column("actor_id", Text, nullable=False),
    Column("roles", Json, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("merge", Text, nullable=False),
    Column("dry_run", Boolean, nullable=False),
    Column("format", Text),
    Column("reply_queue", Text),
    Column("listeners", Json),
    Column("trace", Json),
    Column("request_id", Text),
    Column("parent", Name),
    Column("first_item", Integer),
    Column("revision", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("ready", Boolean, nullable=False),
    Column("stop", Text),
    Column("deadline_at", Double),
    Column("time_left", Double),
    Column("wake_at", Double),
    Column("watchers", Json),
    Column("closed_at", Double),
    Column("purged", Boolean, nullable=False),
    Column("weight", Integer, nullable=False, server_default="1"),
    Column("metadata", Text),
    Column("admitting", Boolean),
    # When the next call whose tool has a retention of its own is to be purged.
    Column("purge_at", Double),
    # The ids of the people who are to be erased from it once it is closed. If its actor is one, all of it goes.
    Column("erasing", Json),
    _partial("turns_waking", "wake_at IS NOT NULL", "fleet", "wake_at"),
    _partial("turns_of_parent", "parent IS NOT NULL", "parent", "first_item"),
    _partial("turns_to_purge", "NOT purged", "fleet", "created_at"),
    _partial("turns_to_purge_early", "purge_at IS NOT NULL", "fleet", "purge_at"),
    _partial("turns_to_forget", "purged", "fleet", "created_at"),
    _partial("turns_to_erase", "erasing IS NOT NULL", "fleet", "id"),
    # For searches. A turn has one entry in each, however many calls it has.
    Index("toolfleet_turns_of_tenant", "tenant", "created_at"),
    Index("toolfleet_turns_of_conversation", Folded(text("conversation")), "created_at"),
    Index("toolfleet_turns_of_actor", Folded(text("actor_id")), "created_at"),
)

#: The turns that have been deleted, and must still never run again.
forgotten = Table(
    "toolfleet_forgotten", metadata, Column("identity", Uuid(as_uuid=False), primary_key=True), sqlite_with_rowid=False
)

calls = Table(
    "toolfleet_calls",
    metadata,
    Column("turn_id", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("call_id", Text, nullable=False),
    Column("tool", Text, nullable=False),
    Column("effect", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("key", Name),
    Column("terms", Json, key="policy", nullable=False),
    Column("arguments", Text),
    Column("masked", Text),
    Column("state", Text, nullable=False),
    Column("reported", Text),
    Column("step", Text),
    Column("lane", Name),
    Column("due_at", Double),
    Column("waits_for", Name),
    Column("token", Text),
    Column("worker", Name),
    Column("batch", Name),
    Column("attempts", Integer, nullable=False),
    Column("retries", Integer, nullable=False),
    Column("doubts", Integer, key="uncertain_attempts", nullable=False),
    Column("losses", Integer, key="worker_losses", nullable=False),
    Column("read_backs", Integer, nullable=False),
    Column("checked", Boolean, nullable=False),
    Column("started_at", Double),
    Column("stopped_at", Double),
    Column("last_token", Text),
    Column("astray", Boolean, key="maybe_running", nullable=False),
    Column("settled_at", Double),
    Column("code", Text),
    Column("message", Text),
    Column("next_step", Text),
    Column("output", Text),
    Column("unmasked", Text),
    Column("truncated", Boolean, nullable=False),
    Column("images", Json),
    Column("evidence", Text),
    Column("request_id", Text),
    Column("duplicate_of", Text),
    Column("undo", Text),
    Column("preview", Text),
    Column("approver", Text),
    Column("approval_expires_at", Double),
    Column("frozen", Text),
    Column("items", Integer),
    Column("mixed", Boolean, nullable=False),
    Column("unknown_items", Integer, nullable=False, server_default="0"),
    Column("parked_in", Name),
    Column("contradicted", Boolean),
    Column("deferral", Json),
    Column("job", Text),
    Column("priority", Integer, nullable=False, server_default="0"),
    Column("versions", Text),
    Column("earlier_results", Text),
    # A call with a step to take is either due or claimed, never both or neither, so no call can be forgotten.
    CheckConstraint(
        "(step IS NULL AND due_at IS NULL AND worker IS NULL)"
        " OR (step IS NOT NULL AND (due_at IS NULL) <> (worker IS NULL))",
        name="toolfleet_calls_due_or_claimed",
    ),
    _partial("calls_due", "due_at IS NOT NULL", "lane", "due_at", "turn_id", "position"),
    # Parked calls stand apart here, under their fleet's name, so that finding due calls never has to pass them.
    Index(
        "toolfleet_calls_placed",
        text("coalesce(parked_in, lane)"),
        *("due_at", "turn_id", "position"),
        postgresql_where=text("due_at IS NOT NULL"),
        sqlite_where=text("due_at IS NOT NULL"),
    ),
    _partial(
        "calls_by_priority",
        "due_at IS NOT NULL",
        *("lane", text("coalesce(waits_for, '')"), text("priority DESC"), "turn_id", "position"),
    ),
    _partial("calls_with_priority", "due_at IS NOT NULL AND priority <> 0", "lane"),
    _partial("calls_claimed", "worker IS NOT NULL", "worker"),
    _partial("calls_in_line", "waits_for IS NOT NULL", "waits_for", "tool", "turn_id", "position"),
    _partial("calls_of_batch", "batch IS NOT NULL", "batch"),
    _partial("calls_for_people", "state IN ('pending_approval', 'unknown')", "turn_id", "position"),
    _partial("calls_to_check", "(contradicted OR undo = 'unknown')", "turn_id", "position"),
    _partial("calls_pending", "state = 'pending'", "turn_id", "position"),
    _partial("calls_by_request_id", "request_id IS NOT NULL", Folded(text("request_id"))),
    _partial("calls_bulk", "frozen IS NOT NULL", "turn_id", "position"),
)

#: The append-only audit trail. Each row records what one transaction did to one turn's calls.
events = Table(
    "toolfleet_events",
    metadata,
    Column("turn_id", BigInteger, primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    # A list of [position, what, detail].
    Column("entries", Json, nullable=False),
)

#: Outputs that are too long to show a model. They have their own table so that loading a turn does not load them.
outputs = Table(
    "toolfleet_outputs",
    metadata,
    Column("turn_id", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("body", Text, nullable=False),
    Column("cut", Boolean, nullable=False),
)

#: Each call's newest progress, and the revision of its turn that recorded it.
progress = Table(
    "toolfleet_progress",
    metadata,
    Column("turn_id", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("revision", Integer, nullable=False),
    Column("at", Double, nullable=False),
    Column("body", Text, nullable=False),
)

#: Idempotency keys. At most one turn holds a key at a time.
keys = Table(
    "toolfleet_keys",
    metadata,
    Column("key", Name, primary_key=True),
    Column("identity", Name, nullable=False),
    # Set once the call has succeeded.
    Column("expires_at", Double),
    _partial("keys_expiring", "expires_at IS NOT NULL", "expires_at"),
)

#: For each set of identical reads, the call whose result they share. It may not have one yet.
cache = Table(
    "toolfleet_cache",
    metadata,
    Column("key", Name, primary_key=True),
    Column("ref", Name, nullable=False),
    # Digests: of the actor, and of the read's resource or else again of the actor.
    Column("actor", Name, nullable=False, index=True),
    Column("subject", Name, nullable=False, index=True),
    # When the row may be deleted.
    Column("expires_at", Double, nullable=False, index=True),
)

#: The slots that are held. A resource has one slot, and a concurrency limit has as many as it allows.
holds = Table(
    "toolfleet_holds",
    metadata,
    Column("name", Name, primary_key=True),
    Column("slot", Integer, primary_key=True),
    # A pending call keeps its resource under its ref, and with an empty worker.
    Column("token", Text, nullable=False),
    Column("worker", Name, nullable=False),
    _partial("holds_of_workers", "worker <> ''", "worker"),
)

#: A worker's lease, which covers all of its claims and holds. They are void once the row is gone.
workers = Table(
    "toolfleet_workers",
    metadata,
    Column("id", Name, primary_key=True),
    Column("fleet", Name, nullable=False),
    Column("name", Text, nullable=False),
    Column("queues", Json, nullable=False),
    Column("tools", Json, nullable=False),
    Column("concurrency", Integer, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("draining", Boolean, nullable=False),
    # The backlogs that this worker recently found blocked by a limit. Adding workers would not speed them up.
    Column("held_lanes", Json, nullable=False),
    # Maps each tool to a list that starts with its queue.
    Column("catalog", Json),
    Column("release", Name),
    # The id of the first of its encryption keys, if it has any.
    Column("first_key", Text),
)

#: What each version of each team's code has. `lifecycle.teams` explains the columns, and `tools.catalog` the body.
releases = Table(
    "toolfleet_releases",
    metadata,
    Column("fleet", Name, primary_key=True),
    Column("digest", Name, primary_key=True),
    Column("named", Text),
    Column("app", Text, nullable=False),
    Column("lasting", Boolean, nullable=False),
    Column("tools", Json, nullable=False),
    Column("kept", Json, nullable=False),
    Column("team", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("body", Text, nullable=False),
)

#: Limits that are paused on every worker, because an upstream asked callers to back off.
pauses = Table(
    "toolfleet_pauses",
    metadata,
    Column("name", Name, primary_key=True),
    Column("until", Double, nullable=False),
)

#: The queues that wait for a limit which they share with other queues, and since when.
limit_requests = Table(
    "toolfleet_limit_requests",
    metadata,
    Column("name", Name, primary_key=True),
    Column("queue", Name, primary_key=True),
    Column("since", Double, nullable=False),
    Column("until", Double, nullable=False),
)

#: When each count of a rate is next idle. Only embedded workers without Redis count their rates here.
rates = Table(
    "toolfleet_rates",
    metadata,
    Column("name", Name, primary_key=True),
    Column("idle_at", Double, nullable=False),
)

#: What has been spent of each count of a budget, in each window. The amounts are decimals, as text.
budgets = Table(
    "toolfleet_budgets",
    metadata,
    Column("name", Name, primary_key=True),
    Column("spent", Text, nullable=False),
    Column("cap", Text, nullable=False),
    Column("renews_at", Double, index=True),
)

#: The counts of limits whose last attempts have failed. `lifecycle.breakers` explains the columns.
breakers = Table(
    "toolfleet_breakers",
    metadata,
    Column("name", Name, primary_key=True),
    Column("failures", Integer, nullable=False),
    Column("until", Double),
    Column("probe", Text),
    Column("changed_at", Double, nullable=False, index=True),
)

NOT_ABOUT_TOKENS = "action NOT IN ('create_token', 'revoke_token')"

#: The audit trail of what operators have done. Its newest id tells a worker whether the controls have changed.
operations = Table(
    "toolfleet_operations",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("fleet", Name, nullable=False),
    Column("at", Double, nullable=False),
    Column("person", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("detail", Json, nullable=False),
    Index("toolfleet_operations_of_fleet", "fleet", "id"),
    _partial("operations_of_controls", NOT_ABOUT_TOKENS, "fleet", "id"),
)

#: The switches and changed limits that are in force. `tools.controls` explains the columns.
controls = Table(
    "toolfleet_controls",
    metadata,
    *(Column(name, Name, primary_key=True) for name in ("fleet", "kind", "subject", "tenant", "actor")),
    Column("operation", BigInteger, nullable=False),
    Column("rate", Text),
    Column("concurrency", Integer),
)

#: How often the same call has failed in a conversation.
failure_counts = Table(
    "toolfleet_strikes",
    metadata,
    Column("name", Name, primary_key=True),
    Column("count", Integer, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),
)

#: The outbox: notices that are yet to be delivered to listeners and reply queues. Each is written in the same
#: transaction as the change that it reports.
notices = Table(
    "toolfleet_notices",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("fleet", Name, nullable=False),
    Column("kind", Name, nullable=False),
    Column("ref", Text, nullable=False),
    Column("queue", Text),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("tries", Integer, nullable=False),
    # Set only for a result that is kept for a reader over HTTP.
    Column("tenant_digest", Name),
    Index("toolfleet_notices_due", "fleet", "kind", "due_at"),
    _partial("notices_kept", "tenant_digest IS NOT NULL", "fleet", "queue", "due_at"),
    _partial("notices_kept_by_tenant", "tenant_digest IS NOT NULL", "fleet", "queue", "tenant_digest", "due_at"),
    # A delivery is acknowledged by its notice's id, so an id must never be reused.
    sqlite_autoincrement=True,
)

#: The stored item lists of bulk calls, in pages. Each attempt to build a list writes under its own claim token, and the
#: call records which attempt's list counts.
pages = Table(
    "toolfleet_pages",
    metadata,
    Column("ref", Name, primary_key=True),
    Column("token", Name, primary_key=True),
    Column("first_item", Integer, primary_key=True),
    Column("size", Integer, nullable=False),
    # A JSON list with an entry for each item: its arguments as JSON text, or a pair of that text and the paths of its
    # frozen defaults.
    Column("body", Text, nullable=False),
)

#: Dead letters: messages that no worker could use.
bad_messages = Table(
    "toolfleet_bad_messages",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("fleet", Name, nullable=False),
    Column("at", Double, nullable=False),
    Column("reason", Text, nullable=False),
    Column("body", Text, nullable=False),
)

#: Access tokens for the HTTP server.
tokens = Table(
    "toolfleet_tokens",
    metadata,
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
    Column("actor_roles", Json),
    Column("rate", Text),
)

#: Random keys, such as the one that completion tokens are made with.
secrets = Table(
    "toolfleet_secrets",
    metadata,
    Column("name", Name, primary_key=True),
    Column("value", Text, nullable=False),
)

#: Console sessions. One that was opened with a token has no rights of its own: each request reads them from the token.
sessions = Table(
    "toolfleet_sessions",
    metadata,
    Column("digest", Name, primary_key=True),
    Column("token_id", Name, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),
    # For a person whom an identity provider has vouched for: their id, and their purposes, tenants and roles.
    Column("fleet", Text),
    Column("holder", Text),
    Column("rights", Json),
)
