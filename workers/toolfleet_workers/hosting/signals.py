"""The signals that stop a process."""

import os
import signal


def shutdown_signals() -> list[signal.Signals]:
    """Returns those besides Ctrl-C: SIGTERM, and SIGHUP from a closed terminal unless `nohup` ignores it."""
    hang_up = getattr(signal, "SIGHUP", None)
    return [signal.SIGTERM, *([hang_up] if hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN else [])]


def die_on(*numbers: signal.Signals) -> None:
    """Makes these signals end the process at once, even as PID 1, which gets only those that it handles."""
    for number in numbers:
        signal.signal(number, (lambda got, _: os._exit(128 + got)) if os.getpid() == 1 else signal.SIG_DFL)
