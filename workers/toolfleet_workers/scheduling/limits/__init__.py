"""The limits that a due call must pass before it is claimed.

Each kind of limit is a `Check` in a module of its own. To add a kind, write one and list it in `checks.default_limits`.
"""
