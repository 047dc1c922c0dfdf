"""Faults inside a process, switched on by files in FOLDER. The product has no hooks for them; they are patched in."""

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


def _before(owner, method, step):
    original = getattr(owner, method)

    def patched(*args, **options):
        step(*args)
        return original(*args, **options)

    setattr(owner, method, patched)


def _install_points():
    from toolfleet_workers.execution.runner import Runner
    from toolfleet_workers.intake.router import RequestRouter
    from toolfleet_workers.replies import Replies
    from toolfleet_workers.scheduling.claimer import Claimer

    def before_commit(claiming):
        for turn in claiming._transaction.turns.values():
            for _, what, _ in turn.events:
                point({"running": POINTS[1], "succeeded": POINTS[5]}.get(what, "nowhere"))

    def after_commit(replies, transaction):
        if any(turn.ready and turn.new_results for turn in transaction.turns.values()):
            point(POINTS[6])

    _before(RequestRouter, "_admit", lambda *_: point(POINTS[0]))
    _before(Claimer, "next_due", before_commit)
    _before(Runner, "start", lambda *_: point(POINTS[2]))
    _before(Replies, "announce", after_commit)
    _before(envelope, "wrap", lambda task, header, payloads: '"succeeded"' in "".join(payloads) and point(POINTS[7]))


def _remove_guard():
    """Run a lost worker's writes again, as a queue with late acknowledgement does."""
    from toolfleet_workers.lifecycle import settling
    from toolfleet_workers.lifecycle.attempts import AttemptOutcome

    def forget_the_doubt(turn, call, token, result, *_):
        if result.outcome is AttemptOutcome.LOST:
            result.outcome = AttemptOutcome.NOT_ENTERED

    _before(settling, "settle", forget_the_doubt)
