"""The signals on which a process that runs tools finishes them before it ends."""

import signal


def polite_signals() -> list[signal.Signals]:
    """Besides Ctrl-C: a supervisor's request, and a closed terminal, unless `nohup` has said to ignore that."""
    hang_up = getattr(signal, "SIGHUP", None)
    return [signal.SIGTERM, *([hang_up] if hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN else [])]
