"""The worker's side of the ledger: one thread that admits, settles and claims in shared transactions."""
