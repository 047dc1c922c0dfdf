"""What is left of a turn as it ages."""

import contextlib
import secrets

import pytest
from sqlalchemy import func, select, text

from tests.privacy.shop import add_tools, opened, personal_data, use_everything
from tests.support.turns import USER, call, one, run
from toolfleet_contracts import ConfigurationError, NotFound, TurnForgotten
from toolfleet_workers import Toolset
from toolfleet_workers.ledger import forgetting, migrations, retention, schema, steps
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.maintenance.cleaner import clean

DAY = 86400


def turns_of(url, fleet):
    with opened(url, fleet) as database, database.direct() as tx:
        return tx.run(select(func.count()).where(schema.turns.c.fleet == fleet.name)).scalar()


def test_a_turn_is_deleted_only_if_audit_days_is_set_and_then_still_never_runs(fleet, start, database_url):
    seen, client, url = add_tools(fleet), start(max_shown_bytes=512), database_url
    refs = use_everything(client, seen, USER, "old")
    waiting = one(client, call("ask", text="open"))
    everything = turns_of(url, fleet)
    with opened(url, fleet) as database:
        list(clean(database, fleet.name, 0, None))
        assert turns_of(url, fleet) == everything
        with personal_data(url, fleet) as data:
            trail = list(data.export(Subject(None), days=0))
        denied = next(each for each in trail if each["ref"] == refs.denied)
        assert (denied["arguments"], denied["history"][-1]["reason"]) == (None, "old")
        assert waiting.ref not in [each["ref"] for each in trail]
        list(clean(database, fleet.name, 0, 0))
    assert turns_of(url, fleet) == 1 and client.call(waiting.ref, actor=USER).arguments == {"text": "open"}
    with pytest.raises(TurnForgotten):
        run(client, call("pay", order="old", amount="73.19"), turn="paid-u-1")
    assert one(client, call("pay", order="old", amount="73.19")).code == "IDEMPOTENCY_CONFLICT"
    assert seen.paid == ["old"]


def test_workers_purge_and_delete_as_time_passes(fleet):
    add_tools(fleet)
    with pytest.raises(ConfigurationError, match="may not be less than retention_days"):
        fleet.testing(audit_days=5)
    with fleet.testing(audit_days=90) as client:
        ref = one(client, call("pay", order="1", amount="73.19")).ref
        client.advance(89 * DAY)
        assert client.call(ref, actor=USER).state == "succeeded"
        client.advance(2 * DAY)
        with pytest.raises(NotFound):
            client.call(ref, actor=USER)


def test_a_tool_keeps_its_payloads_for_less_long_and_so_do_copies_of_them(fleet, tmp_path):
    health = Toolset("health", retention_days=2)

    @health.tool(description="Chart.", effect="read", retention_days=20)
    def chart(name: str):
        return f"{name} " * 1000

    @health.tool(description="Note.", key="{name}", retention_days=0.5)
    def note(name: str):
        return name

    fleet.include(health)
    fleet.tool(name="hours", description="Hours.", effect="read")(lambda: "9 to 5")
    fleet.add_result_reader()
    with fleet.testing(max_shown_bytes=2000) as client:
        calls = [call("chart", name="MARK"), call("note", name="MARK"), call("hours"), call("note", nom="MARK")]
        refs = [result.ref for result in run(client, *calls, turn="t").results]
        refs.append(one(client, call("read_result", ref=refs[0])).ref)

        def kept():
            return [client.call(ref, actor=USER).arguments is not None for ref in refs]

        client.advance(0.6 * DAY)
        assert kept() == [True, False, True, False, False]
        repeat = one(client, calls[1])
        assert repeat.duplicate and "no longer kept" in repeat.message
        client.advance(1.5 * DAY)
        assert kept() == [False, False, True, False, False]
        results = run(client, *calls, turn="t").results
        assert [result.output for result in results] == [None, None, "9 to 5", None]
        assert "no longer kept" in results[0].message


def test_each_transaction_of_cleaning_is_bounded_by_the_weight_of_its_turns(fleet, start, database_url):
    fleet.tool(name="look", description="Look.", effect="read")(lambda: None)
    client = start()
    for _ in range(3):
        run(client, *[call("look")] * (steps.STEP // 2))
    with opened(database_url, fleet) as database:
        for chore in (retention.purge, forgetting.forget_old):
            with database.transaction() as tx:
                assert chore(tx, fleet.name, 0) == (2, True)


def test_a_deleted_turn_takes_under_150_bytes_in_postgresql(postgresql_server):
    with contextlib.closing(Database(postgresql_server.new_database())) as database:
        migrations.migrate(database)
        with database.transaction() as tx:
            tx.run_rows(forgetting._REMEMBER, [(secrets.token_hex(16),) for _ in range(5000)])
            assert tx.run(text("SELECT pg_total_relation_size('toolfleet_forgotten')")).scalar() / 5000 < 150
