"""Every decision about a turn and its calls, as functions of their records and the time. No I/O."""
