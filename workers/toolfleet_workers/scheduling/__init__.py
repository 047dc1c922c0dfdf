"""Deciding what starts when: the scheduler's loop and its transaction, claims, lanes, limits, polling and leases."""
