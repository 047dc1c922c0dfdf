"""Shorthand for sending turns."""

import itertools

from toolfleet_contracts import Actor, Call

USER = Actor(tenant="acme", id="u-1", roles={"verified"})
COLLEAGUE = Actor(tenant="acme", id="u-2", roles={"verified"})
BOSS = Actor(tenant="acme", id="boss", roles={"finance", "approver"})
STRANGER = Actor(tenant="other", id="u-1", roles={"verified", "finance", "approver"})

_turns = itertools.count()


def call(tool, /, **arguments):
    return Call(tool, arguments)


def where(**options):
    """The keyword arguments that every turn needs; by default a new turn of one conversation."""
    return {"actor": USER, "conversation": "c", "turn": f"t{next(_turns)}", "timeout": 60} | options


def run(client, *calls, **options):
    return client.run(list(calls), **where(**options))


def submit(client, *calls, **options):
    return client.submit(list(calls), **where(**options))


def one(client, a_call, **options):
    (result,) = run(client, a_call, **options).results
    return result


def statuses(turn):
    return [result.status.value for result in turn.results]


def codes(turn):
    return [result.code for result in turn.results]
