"""The application's own data about a turn."""

import contextlib

import pytest

from tests.support.ledger import dump
from tests.support.turns import USER, call, one, where
from toolfleet_contracts import InvalidRequest
from toolfleet_workers import Context
from toolfleet_workers.ledger import retention
from toolfleet_workers.ledger.database import Database


def test_it_reaches_hooks_handlers_and_items_and_not_the_model_and_is_purged(start, fleet, database_url):
    seen, marker = [], f"marker-{fleet.name}"

    @fleet.tool(resource="{n}")
    def greet(ctx: Context, n: int):
        """Greet."""
        seen.append(ctx.metadata.pop("locale"))

    greet.authorize(lambda ctx, args: ctx.metadata.pop("locale") == marker)

    @fleet.bulk(greet)
    def greet_all():
        """Greet all."""
        yield [{"n": 2}]

    client, calls, named = start(), [call("greet", n=1), call("greet_all")], where()
    turn = client.run(calls, **named, metadata={"locale": marker})
    assert (turn.outcome, seen, marker in str(turn.messages("anthropic"))) == ("complete", [marker] * 2, False)
    assert client.run(calls, **named, metadata={"locale": "other"}).replayed
    assert client.call(turn.results[0].ref, actor=USER).metadata == {"locale": marker}
    with contextlib.closing(Database(database_url)) as database, database.transaction() as tx:
        retention.purge(tx, fleet.name, 0)
    assert marker not in dump(database_url)


@pytest.mark.parametrize("metadata", [{"a": "x" * 9000}, {"a": object()}, {"a": float("nan")}, {"a": "\ud800"}, [1]])
def test_it_is_a_small_json_object(fleet, metadata):
    with fleet.testing() as client, pytest.raises(InvalidRequest, match="metadata"):
        one(client, call("any"), metadata=metadata)
