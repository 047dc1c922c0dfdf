"""Faults inside a process, switched on by files in FOLDER."""

import contextlib
import os
import signal
from pathlib import Path

from toolfleet_producers.broker import envelope

#: Every step between a turn's arrival and its reply.
POINTS = (
    "on receipt",
    "before the claim commits",
    "after the claim commits",
    "in the handler, before the effect",
    "in the handler, after the effect",
    "before the result commits",
    "after the result commits",
    "before the reply is published",
)

FOLDER = Path(os.environ.get("FOLDER", "."))


def point(name):
    """Die here, if the test has asked for that. Whoever removes the file is the one who dies."""
    if os.environ.get("SWEEP"):
        with contextlib.suppress(FileNotFoundError):
            (FOLDER / name).unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def repeat_messages():
    share = envelope.share
    envelope.share = lambda payloads: [*share(payloads)] * (2 if (FOLDER / "twice").exists() else 1)


def install():
    repeat_messages()
    if os.environ.get("SWEEP"):
        _install_points()
    if os.environ.get("WITHOUT_GUARD"):
        _remove_guard()


def _install_points():
    from toolfleet_workers.fault_points import FaultPoint, injected

    def changes(transaction):
        return {
            what for turn in (*transaction.turns.values(), *transaction.started_early) for _, what, _ in turn.events
        }

    def reached(where, subject):
        if where is FaultPoint.TURN_RECEIVED:
            point("on receipt")
        elif where is FaultPoint.BEFORE_REPLY:
            if '"succeeded"' in "".join(subject):
                point("before the reply is published")
        else:
            when = "before" if where is FaultPoint.BEFORE_COMMIT else "after"
            for change, what in (("running", "claim"), ("succeeded", "result")):
                if change in changes(subject):
                    point(f"{when} the {what} commits")

    injected.append(reached)


def _remove_guard():
    """Run a lost worker's writes again, as a queue with late acknowledgement does."""
    from toolfleet_workers.lifecycle import settling

    recover = settling.recover
    settling.recover = lambda turn, call, token, _, *rest: recover(turn, call, token, True, *rest)
