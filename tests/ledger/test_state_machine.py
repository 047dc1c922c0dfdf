"""Any interleaving of two workers, their mishaps and people's decisions keeps the promises.

The ledger and the transactions are real. The clock, the handlers and the upstream are the test's.
"""

import itertools
import secrets
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sqlalchemy import func, select

from tests.support.turns import BOSS, USER
from toolfleet_contracts import State
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Cancel, Decide, Submit
from toolfleet_contracts.states import FINAL, NO_EFFECT, TRANSITIONS
from toolfleet_workers import Batch, Fleet, Limit
from toolfleet_workers.admission import Admission
from toolfleet_workers.dispatch.cache import TurnCache
from toolfleet_workers.dispatch.claiming import Claiming
from toolfleet_workers.dispatch.gates import Gates
from toolfleet_workers.dispatch.lanes import Lanes
from toolfleet_workers.dispatch.operations import Recover, Settle
from toolfleet_workers.dispatch.round import Round
from toolfleet_workers.intake import changes
from toolfleet_workers.ledger import audit, backlog, leases, migrations, schema, turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.endings import Ending, How
from toolfleet_workers.lifecycle.records import Step
from toolfleet_workers.settings import TestSettings as Settings
from toolfleet_workers.telemetry.observer import Observer
from toolfleet_workers.tools.outputs import Output

TOOLS = {
    "read": {"effect": "read"},
    "write": {"resource": "{on}"},
    "bare": {},
    "keyed": {"key": "{on}", "resource": "{on}", "key_ttl": 1e9},
    "idempotent": {"effect": "idempotent", "resource": "{on}", "limits": [Limit("two", concurrency=2)]},
    "batched": {"effect": "idempotent", "resource": "{on}", "batch": Batch(2, 0)},
    "verified": {"resource": "{on}", "lands_within": 1},
    "approved": {"approval": True, "resource": "{on}", "approval_ttl": 50},
}
CALLS = st.lists(st.tuples(st.sampled_from([*TOOLS, "missing"]), st.sampled_from("xy")), min_size=1, max_size=4)
MERGES = st.sampled_from(["collect", "collect", "fail_fast", "all_or_nothing", "quorum(1)"])
#: How a handler ends, and whether it had taken effect.
ENDINGS = [(How.SUCCEEDED, True), (How.FAILED, False), (How.RETRY, False), (How.RAISED, True), (How.RAISED, False)]
SOME = st.integers(0, 7)


def make_fleet():
    fleet = Fleet(f"f{secrets.token_hex(4)}")
    for name, options in TOOLS.items():
        tool = fleet.add_tool(name=name, description="Act.", schema={}, handler=print, retries=2, **options)
        if name in ("write", "keyed", "idempotent", "approved"):
            tool.undo(lambda ctx, args, output: None)
    fleet.tools["verified"].read_back(lambda ctx, args: None)
    return fleet


@dataclass
class Worker:
    id: str
    lanes: Lanes
    gates: Gates
    cache: TurnCache = field(default_factory=TurnCache)
    #: Whether its lease stands.
    leased: bool = True


class Rollback(Exception):
    pass


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, database):
        super().__init__()
        self.database, self.fleet, self.settings = database, make_fleet(), Settings()
        self.admission = Admission(self.fleet, self.settings, hooks=None)
        self.now, self.numbers = 1000.0, itertools.count()
        self.workers = [self.new_worker(), self.new_worker()]
        self.drafts, self.applied = [], []
        #: Claims whose handlers have not exited, each with its worker.
        self.running = []
        self.happened, self.entered_unasked, self.ended_as = set(), Counter(), {}

    def new_worker(self):
        lanes = Lanes(self.fleet, {"default"}, capacity=3)
        worker = Worker(f"{self.fleet.name}|{next(self.numbers)}", lanes, Gates(lanes, None, Observer()))
        with self.database.direct() as tx:
            leases.register(tx, self.fleet.name, leases.Peer(worker.id, [], []), "w", 3, 3600, False)
        return worker

    def commit(self, worker, *operations, fate="commits"):
        """fate: the transaction `commits`, `fails`, or commits and `seems to fail`."""
        try:
            with self.database.transaction() as tx:
                tx.now = self.now
                worker.lanes.due = backlog.look(tx, self.fleet.name, None, ()).lanes
                round = Round(tx, self.fleet, self.settings, worker.cache)
                round.apply(operations, timers=True)
                claims = Claiming(round, worker.lanes, worker.gates, worker.id).claim() if worker.leased else []
                round.save(worker.id)
                if fate == "fails":
                    raise Rollback
        except Rollback:
            pass
        if fate != "commits":
            self.sweep(worker)
            return self.commit(worker, *operations)
        round.close()
        self.applied += operations
        for token in round.exited:
            worker.lanes.claims.pop(token, None)
        for claim in claims:
            self.enter(worker, claim)
        return None

    def enter(self, worker, claim):
        worker.lanes.claims[claim.token] = claim
        self.running.append((worker, claim))
        if claim.step is Step.RUN and claim.tool.options.effect == "write":
            self.entered_unasked[claim.members[0].ref] += 1

    def sweep(self, worker):
        with self.database.direct() as tx:
            claims = leases.claims_to_check(tx, self.fleet.name, worker.id)
            holds = leases.holds_to_check(tx, self.fleet.name, worker.id)
        mine = worker.lanes.claims
        orphans = [claim for claim in claims if claim.token not in mine]
        self.commit(worker, Recover(orphans, [hold for hold, _ in holds if hold.token not in mine], worker.id))

    def some(self, items, index):
        return items[index % len(items)]

    FATES = st.sampled_from(["commits"] * 4 + ["fails", "seems to fail"])

    @rule(calls=CALLS, merge=MERGES, deadline=st.none() | st.just(5.0), by=SOME, fate=FATES)
    def submit(self, calls, merge, deadline, by, fate):
        proposed = [ProposedCall(id="c", name=name, arguments=f'{{"on": "{on}"}}') for name, on in calls]
        turn = str(next(self.numbers))
        request = Submit(
            id="r", actor=USER, conversation="c", turn=turn, calls=proposed, merge=merge, deadline=deadline
        )
        self.drafts.append(draft := self.admission.screen(request))
        self.commit(self.some(self.workers, by), changes.Admit(draft, print), fate=fate)

    @precondition(lambda self: self.running)
    @rule(which=SOME, ending=st.sampled_from(ENDINGS), fate=FATES)
    def finish(self, which, ending, fate):
        worker, claim = self.running.pop(which % len(self.running))
        (how, took_effect), refs = ending, {member.ref for member in claim.members}
        if claim.step is Step.READ_BACK:
            how = How.SUCCEEDED if refs <= self.happened else How.NOT_FOUND
        elif claim.step is Step.RUN and took_effect:
            self.happened |= refs
        elif claim.step is Step.RUN and how is How.RETRY:
            self.entered_unasked.subtract(refs)
        told = Ending(how, None if how is How.SUCCEEDED else problems.CRASHED, Output("1"))
        self.commit(worker, Settle(claim, [(member, told) for member in claim.members], exited=True), fate=fate)

    @precondition(lambda self: self.running)
    @rule(which=SOME)
    def time_out(self, which):
        worker, claim = self.some(self.running, which)
        if claim.step is not Step.READ_BACK:
            ending = Ending(How.TIMED_OUT, problems.TIMED_OUT)
            self.commit(worker, Settle(claim, [(member, ending) for member in claim.members], exited=False))

    @rule(which=SOME, only_paused=st.booleans(), took_effect=st.booleans())
    def lose_a_worker(self, which, only_paused, took_effect):
        lost = self.workers.pop(which % 2)
        lost.leased = False
        with self.database.direct() as tx:
            leases.resign(tx, lost.id)
        if not only_paused:
            cut_short = [claim for worker, claim in self.running if worker is lost and claim.step is Step.RUN]
            self.happened |= {member.ref for claim in cut_short for member in claim.members if took_effect}
            self.running = [(worker, claim) for worker, claim in self.running if worker is not lost]
        self.workers.append(self.new_worker())
        self.sweep(self.workers[0])

    @precondition(lambda self: self.applied)
    @rule(which=st.integers(0, 50), by=SOME)
    def repeat_an_operation(self, which, by):
        self.commit(self.some(self.workers, by), self.some(self.applied, which))

    @precondition(lambda self: self.drafts)
    @rule(which=SOME, position=st.integers(0, 3), approve=st.booleans(), by=SOME)
    def decide(self, which, position, approve, by):
        request = Decide(
            id="r", actor=BOSS, ref=f"{self.some(self.drafts, which).identity}-{position}", approve=approve
        )
        self.commit(self.some(self.workers, by), changes.decision(request))

    @precondition(lambda self: self.drafts)
    @rule(which=SOME, by=SOME)
    def cancel(self, which, by):
        request = Cancel(id="r", actor=USER, conversation="c", turn=self.some(self.drafts, which).request.turn)
        self.commit(self.some(self.workers, by), changes.about_turn(self.fleet.name, request, None))

    @rule(seconds=st.sampled_from([0.1, 2, 30]), by=SOME)
    def wait(self, seconds, by):
        self.now += seconds
        self.commit(self.some(self.workers, by))

    def stored(self):
        with self.database.direct() as tx:
            found = turns.load(tx, self.fleet.name, [draft.identity for draft in self.drafts])
            return [(turn, audit.history(tx, turn)) for turn in found]

    @invariant()
    def results_are_true_and_stay_so(self):
        keyed = Counter()
        for turn, history in self.stored():
            for call in turn.calls:
                ref = turn.ref(call)
                assert self.entered_unasked[ref] <= 1
                if call.state in FINAL:
                    assert self.ended_as.setdefault(ref, call.state) is call.state
                if call.duplicate_of or (call.tool == "approved" and not call.approver):
                    assert call.attempts == 0
                elif call.writes:
                    assert call.state is not State.SUCCEEDED or ref in self.happened
                    assert call.state not in NO_EFFECT or ref not in self.happened
                    keyed[call.key] += call.tool == "keyed" and ref in self.happened and call.undo != "done"
                trail = [State(e.what) for e in history if e.position == call.position and e.what in set(State)]
                assert (trail[0], trail[-1]) == (State.REQUESTED, call.state)
                assert all(after in TRANSITIONS[before] for before, after in itertools.pairwise(trail))
        assert max(keyed.values(), default=0) <= 1

    @invariant()
    def holds_exclude(self):
        live = [claim for worker, claim in self.running if worker.leased and claim.step in (Step.RUN, Step.UNDO)]
        written = [{m.arguments for m in claim.members} for claim in live if claim.tool.resource]
        assert all(first.isdisjoint(second) for first, second in itertools.combinations(written, 2))
        assert sum(claim.tool.name == "idempotent" for claim in live) <= 2

    def teardown(self):
        """Once mishaps stop, every call gets a result and nothing stays held."""
        for _ in range(80):
            while self.running:
                self.finish(0, ENDINGS[0], "commits")
            if all(turn.outcome != "pending" for turn, _ in self.stored()):
                break
            self.wait(30, 0)
        assert all(turn.ready and turn.outcome != "pending" for turn, _ in self.stored())
        self.results_are_true_and_stay_so()
        with self.database.direct() as tx:
            held = select(func.count()).where(schema.holds.c.worker.startswith(self.fleet.name))
            assert tx.run(held).scalar() == 0


def test_the_ledger_keeps_its_promises_in_any_interleaving(database_url):
    database = Database(database_url)
    try:
        migrations.migrate(database)
        run_state_machine_as_test(
            lambda: LedgerMachine(database), settings=settings(max_examples=40, stateful_step_count=40)
        )
    finally:
        database.close()
