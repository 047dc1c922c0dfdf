"""What every worker does in the background: it relays the outbox, and cleans the ledger."""
