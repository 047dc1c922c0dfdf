"""Alembic's entry point. `migrate` passes it a connection that is already in a transaction."""

from alembic import context

from toolfleet_workers.ledger.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
