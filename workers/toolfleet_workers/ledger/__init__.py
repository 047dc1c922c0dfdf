"""The ledger: all of toolfleet's SQL, the same for PostgreSQL and SQLite.

To avoid deadlocks, every transaction takes its locks in this order: new turns, existing turns, keys, failure counts,
holds, pauses. The rows of each kind are locked in sorted order. A transaction that needs a row out of that order skips
it if it is locked.
"""
