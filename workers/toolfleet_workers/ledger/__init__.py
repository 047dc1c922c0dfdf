"""The ledger: all of toolfleet's SQL, the same for PostgreSQL and SQLite.

To avoid deadlocks, a transaction takes its locks in this order: new turns, existing turns, breakers, budgets, cached
reads, keys, failure counts, holds, pauses. The rows of each kind are locked in sorted order. A transaction that needs
a turn out of that order skips it if it is locked. Any other deadlock ends at the lock timeout, and is tried again.
"""
