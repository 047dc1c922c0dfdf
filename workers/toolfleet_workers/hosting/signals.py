"""The signals on which a process that runs tools finishes them before it exits."""

import signal


def shutdown_signals() -> list[signal.Signals]:
    """Returns those besides Ctrl-C: SIGTERM, and SIGHUP from a closed terminal unless `nohup` ignores it."""
    hang_up = getattr(signal, "SIGHUP", None)
    return [signal.SIGTERM, *([hang_up] if hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN else [])]
