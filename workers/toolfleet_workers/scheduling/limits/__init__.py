"""The limits that a due call must pass before it is claimed.

Each kind is a `LimitCheck` in a module of its own. To add a kind, write one and list it in `chain.default_limits`.
"""
