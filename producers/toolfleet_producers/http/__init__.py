"""Reaching a fleet through `toolfleet serve`. It needs the `http` extra, and is imported only when it is used."""
