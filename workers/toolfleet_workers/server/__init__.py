"""`toolfleet serve`: an HTTP API, and a console for approvers. Its state is all in the ledger."""
