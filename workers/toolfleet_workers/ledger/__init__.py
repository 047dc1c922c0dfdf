"""All of toolfleet's SQL, the same for PostgreSQL and SQLite.

Transactions take their locks in one order, so they do not deadlock: new turns, existing turns,
keys, strikes, holds, pauses; each kind sorted. Whatever is locked out of that order is skipped if busy.
"""
