"""One seed's story: turns, answers, people and mishaps in a random order, and then calm until everything has ended."""

import contextlib
import itertools
import json
import random
from collections import Counter
from functools import cache, partial

from tests.model import app
from tests.model.oracle import SECRET, Oracle, Sent
from tests.model.privacy import Privacy
from tests.model.simulation import LEASE, Clock, Ledger, SimulatedWorker
from tests.model.upstream import ANSWERS, Upstream
from toolfleet_contracts import Actor, NotAllowed, State, text
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Cancel, Complete, Confirm, Decide, Edit, ListApprovals, Submit, Watch
from toolfleet_workers.ledger import audit
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.service import commands
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.operating import Operations
from toolfleet_workers.settings import TestSettings

ACTORS = [
    *[Actor(tenant="acme", id="ann", roles={"staff"})] * 5,
    *[Actor(tenant="acme", id="bob")] * 2,
    Actor(tenant="other", id="ann"),
]
APPROVERS = [{"approver"}, {"finance"}, {"approver", "finance"}, set()]
MERGES = ["collect", "collect", "fail_fast", "all_or_nothing", "all_or_nothing", "quorum(1)"]
TOOLS = [*app.UNDOABLE, "read", "batched", "paced", "vetted", "missing", *app.CHILDREN]
#: How often each thing happens. Every seed leaves some out, so that the rest meet more often.
ACTIONS = {
    "submit": 20, "answer": 30, "wait": 6, "decide": 8, "cancel": 3, "resolve": 4, "send_again": 2, "spoil_commit": 2,
    "kill": 1, "pause": 1, "redeploy": 3, "toggle_read_back": 2, "end_job": 8, "call_back": 6,
    "operate": 3,
}  # fmt: skip


class Scenario:
    def __init__(self, seed, url, tools=None, actions=None):
        self.chance, self.log, self.seen = random.Random(seed), [], Counter()
        text.chance.seed(seed)
        self.ledger, self.upstream = Ledger.create(url), Upstream(self.chance)
        self.oracle, self.deploy = Oracle(self.ledger, self.upstream), app.Deploy()
        self.ids, self.replies, self.at_rest = map(str, itertools.count()), {}, False
        self.fleet_of = cache(
            partial(app.make_fleet, upstream=self.upstream, wrapped=seed % 4 == 1, cached=seed % 2 == 0)
        )
        self.privacy = Privacy(self, seed)
        teams = (0, 1) if seed % 3 == 2 else (None, None)
        self.workers, self.leaving, self.gone = list(map(self.new_worker, teams)), [], []
        self.tools = tools or self.chance.sample(TOOLS, self.chance.randint(2, 6))
        self.tools += ["read"] if seed % 4 == 0 and not tools else []
        self.only_reads = 0.3 if seed % 4 == 3 and not tools else 0  # such turns start before they are recorded
        kept = {name: weight for name, weight in ACTIONS.items() if weight > 5 or self.chance.random() < 0.7}
        self.actions = list(Counter({name: ACTIONS[name] for name in actions or kept}).elements())

    def play(self, steps):
        try:
            with self.privacy.remembering():
                for _ in range(steps):
                    getattr(self, self.chance.choice(self.actions))()
                    self.privacy.perhaps_act()
                    self.work(self.chance.choice([0, 1, 2, 100, 100]))
                self.finish()
        finally:
            self.upstream.closed = True
            self.upstream.on_request = lambda request: None
            for worker in self.workers + self.leaving + self.gone:
                worker.discard()
            self.ledger.close()
            self.upstream.database.dispose()

    def say(self, line):
        self.log.append(f"{Clock.now - 1000:8.3f} {line}")

    def new_worker(self, team):
        return SimulatedWorker(self.fleet_of(self.deploy), self.ledger, self.hear, team, self.privacy.keys)

    def hear(self, reply):
        self.replies[reply.id] = reply
        try:
            self.oracle.require(SECRET not in reply.model_dump_json(), "secrets", reply)
            if reply.report and reply.report.results is not None:
                self.oracle.check_report(reply.report, self.at_rest)
        except Exception as error:  # the worker that is publishing would keep it
            self.oracle.violations.append(error)

    @property
    def settings(self):
        return TestSettings(encryption_keys=self.privacy.keys)

    @property
    def awake(self):
        return [worker for worker in self.workers + self.leaving if not worker.paused]

    def ask(self, request, is_new=False):
        self.chance.choice([worker for worker in self.workers if not worker.paused]).receive(request, is_new)
        return request.id

    def work(self, passes):
        """Let the workers run for so many passes, or until none has anything to do."""
        for _ in range(passes):
            parts = [part for worker in self.awake for part in (worker.schedule, worker.run_tools)]
            busy = [part() for part in self.chance.sample(parts, len(parts))]
            for error in (*self.oracle.violations, *(fault for worker in self.awake for fault in worker.faults)):
                raise error
            if not any(busy):
                break
            self.ledger.pass_time(0.001)
        for worker in [worker for worker in self.leaving if worker.drained]:
            worker.resign()
            self.leaving.remove(worker)
            self.gone.append(worker)

    def submit(self):
        chance, calls = self.chance, []
        merge = chance.choice(MERGES)
        suitable = {"all_or_nothing": app.UNDOABLE, "quorum(1)": ["read"]}.get(merge, TOOLS)
        tools = [tool for tool in self.tools if tool in suitable] or suitable
        if self.only_reads and chance.random() < self.only_reads:
            merge, tools = "collect", ["read"]
        for _ in range(chance.randint(1, 4)):
            tool = chance.choice(tools if chance.random() < 0.95 else TOOLS)
            arguments = {"thing": chance.choice("xxy"), "amount": chance.choice([1, 1, 1, 1, 1, 2])}
            if "secret" in tool:
                arguments["pin"] = SECRET + chance.choice("1112")
            calls.append((tool, arguments))
        proposed = [
            ProposedCall(id="c", name=tool, arguments=json.dumps(arguments), after=self._earlier(position))
            for position, (tool, arguments) in enumerate(calls)
        ]
        actor, turn = chance.choice(ACTORS), next(self.ids)
        request = Submit(
            id=turn, actor=actor, conversation=chance.choice("aab"), turn=turn, calls=proposed, merge=merge
        )
        request.deadline, request.dry_run = chance.choice([None, None, None, 8]), chance.random() < 0.05
        request.priority = chance.choice([0, 0, 0, 1, -1])
        sent = Sent(request, calls, self.oracle.effects_reported())
        self.oracle.sent[sent.identity] = sent
        self.say(f"{actor.id} of {actor.tenant} sends {sent.identity} in {request.conversation}: {merge} {calls}")
        self.say(f"  after {[c.after for c in proposed]}, deadline {request.deadline}, dry run {request.dry_run}")
        self.ask(request, is_new=True)

    def _earlier(self, position):
        return (self.chance.randrange(position),) if position and self.chance.random() < 0.25 else ()

    def _some_turn(self):
        return self.chance.choice(list(self.oracle.sent.values())[-6:] or [None])

    def _about(self, kind, sent):
        named = sent.request.model_dump(include={"actor", "conversation", "turn", "dry_run"})
        return kind(id=next(self.ids), **named)

    def send_again(self):
        if sent := self._some_turn():
            self.say(f"{sent.identity} is sent again")
            self.ask(sent.request, is_new=self.chance.random() < 0.5)  # as by another producer

    def cancel(self):
        if sent := self._some_turn():
            self.say(f"{sent.identity} is cancelled")
            self.ask(self._about(Cancel, sent))

    def answer(self, how=None):
        if self.upstream.waiting:
            request = self.chance.choice(self.upstream.waiting)
            how = how or self.chance.choices(list(ANSWERS), [12, 4, 1, 1, 2])[0]
            self.say(f"{request}: {how}")
            self.upstream.answer(request, how)

    def end_job(self):
        """A job ends, perhaps before the request that starts it has been answered."""
        starting = [each for each in self.upstream.waiting if each.verb == "start" and not each.ended]
        if job := self.chance.choice([*self.upstream.open_jobs, *starting] or [None]):
            self.upstream.start_job(job)
            self.upstream.end_job(job, self.chance.choice(["done", "done", "done", "declined"]))
            self.say(f"the job of {job} ends: {job.ended}")
            if self.chance.random() < 0.6:
                self.call_back(job)

    def call_back(self, job=None):
        if job := job or self.chance.choice([each for each in self.upstream.jobs.values() if each.ended] or [None]):
            self.say(f"a webhook tells of {job.ref}")
            failure = None if job.ended == "done" else ("DECLINED", "Declined.", "do_not_retry")
            output = json.dumps({"receipt": job.ref})
            self.ask(Complete(id=next(self.ids), token=job.token, output_json=output, failure=failure))

    def wait(self, seconds=None):
        seconds = seconds or self.chance.choice([0.6, 0.6, 3, app.TIMEOUT + 1, 45])
        self.say(f"{seconds} s pass")
        while seconds > 0:
            self.ledger.pass_time(min(seconds, LEASE / 3))
            seconds -= LEASE / 3
            for worker in self.awake:
                worker.beat()
            self.work(100)

    def decide(self):
        """Someone opens their inbox, and decides on a call in it."""
        self.confirm()
        roles = self.chance.choice(APPROVERS)
        approver = Actor(tenant=self.chance.choice(ACTORS).tenant, id="-".join(["boss", *sorted(roles)]), roles=roles)
        inbox = self.replies[self.ask(ListApprovals(id=next(self.ids), actor=approver))].calls
        self.oracle.require(roles or not inbox, "approval", "someone without a role may decide")
        if inbox:
            view, approve = self.chance.choice(inbox), self.chance.random() < 0.8
            self.say(f"{approver.id} {'approves' if approve else 'denies'} {view.ref}")
            if approve:
                self.oracle.approvals.setdefault(view.ref, []).append((approver, view))
            if approve and view.tool == "vetted" and self.chance.random() < 0.3:
                changes = json.dumps({"amount": 3 - view.arguments["amount"]})
                self.say(f"  with {changes}")
                self.ask(
                    Edit(id=next(self.ids), actor=approver, ref=view.ref, arguments_json=changes, version=view.version)
                )
                self.oracle.approvals[view.ref][-1] = (approver, view.model_copy(update={"arguments_json": changes}))
                return
            self.ask(Decide(id=next(self.ids), actor=approver, ref=view.ref, approve=approve, version=view.version))

    def confirm(self):
        """Actors look at their own calls that wait for them."""
        with self.ledger.direct() as tx:
            found = list(audit.search(tx, "model", audit.Filter(state=State.PENDING_APPROVAL)))
        for turn, call in found:
            if (view := view_of(turn, call)).waiting.reason == "confirmation":
                self.say(f"{view.ref} is confirmed")
                self.oracle.confirmed.add((view.ref, view.arguments["amount"]))
                self.ask(Confirm(id=next(self.ids), actor=view.actor, ref=view.ref, yes=True, version=view.version))

    def operate(self, lift_all=False):
        """An operator lifts the switches that are set, or else sets one, or cancels what waits."""
        self.ledger.mishap, registry = None, self.workers[-1].fleet.registry
        operations = Operations(self.ledger, registry, self.settings, Caller.operating("operator"))
        for each in (switches := operations.switches()):
            operations.switch("resume" if each["kind"] == "pause" else "enable", each["tool"], each["tenant"], None)
        self.oracle.stopped = None
        if switches or lift_all:
            return
        tool = self.chance.choice([None, *(each for each in self.tools if each in registry.tools)])
        action, tenant = self.chance.choice(["pause", "pause", "disable", "cancel"]), self.chance.choice([None, "acme"])
        self.say(f"an operator says {action} for {tool} and {tenant}")
        if action == "cancel":
            operations.cancel_waiting(tool, tenant, None, None, False)
        else:
            operations.switch(action, tool, tenant, None)
            self.work(100)
            self.wait(1)
            self.oracle.stopped = (tool, tenant, Clock.now)

    def resolve(self, share=0.5):
        """An operator looks upstream for calls in doubt, and says what is there once nothing more can arrive."""
        with self.ledger.direct() as tx:
            found = list(audit.search(tx, "model", audit.Filter()))
        self.ledger.mishap = None
        for turn, call in found:
            ref, in_doubt = turn.ref(call), "unknown" in (call.state, call.undo)
            if in_doubt and not self.upstream.in_flight(ref) and self.chance.random() < share:
                # For a duplicate or a bulk call this finds nothing, and the fleet must not take their word.
                happened, fleet = self.upstream.stands(ref), self.workers[-1].fleet
                with contextlib.suppress(NotAllowed):
                    change = commands.resolve(
                        Caller.operator("operator", {"approver", "finance"}), ref, happened, None, ""
                    )
                    commands.run_outside_worker(self.ledger, fleet.registry, self.settings, change)
                    self.say(f"{ref} is resolved: it {'took effect' if happened else 'did not'}")

    def spoil_commit(self):
        self.ledger.mishap = self.chance.choice(["fails", "seems to fail"])
        self.say(f"the next transaction {self.ledger.mishap}")

    def toggle_read_back(self):
        self.upstream.blind = not self.upstream.blind
        self.say(f"read-back is {'off' if self.upstream.blind else 'on'}")

    def _replace_worker(self):
        self.ledger.mishap = None
        self.workers.append(self.new_worker(self.workers[0].team))
        return self.workers.pop(0)

    def kill(self):
        self.say("the older worker is killed")
        self.gone.append(self._replace_worker())

    def pause(self):
        worker = self.workers[0]
        worker.paused, worker.was_paused = not worker.paused, True
        self.say(f"the older worker is {'paused' if worker.paused else 'resumed'}")

    def redeploy(self, deploy=None):
        self.deploy = deploy or self.deploy.next(self.chance)
        for _ in range(2 if deploy else self.chance.randint(1, 2)):
            self.say(f"the older worker drains, for {self.deploy}")
            self.leaving.append(worker := self._replace_worker())
            worker.paused = False
            worker.drain()

    def finish(self):
        self.say("the mishaps stop")
        self.upstream.blind, sent = False, list(self.oracle.sent.values())
        self.operate(lift_all=True)
        self.redeploy(self.deploy)
        for pause in [0.6, 0.6, 3, 3, *[10] * 10, *[100] * 20]:
            for each in sent:  # as a producer would: a worker may have dropped the request, or died with it
                if not each.report:
                    self.ask(each.request)
            self.work(100)
            while self.upstream.waiting or self.upstream.open_jobs:
                self.answer("ok")
                self.end_job()
                self.work(100)
            self.decide()
            self.wait(pause)
            if not (unfinished := self._unfinished(sent)):
                break
            self.resolve(share=0.5 if pause < 10 else 1)
        self.oracle.require(not unfinished, "every call ends", unfinished)
        self.wait(2 * LEASE)  # or a worker might pass a request on to one that has gone
        self.at_rest = True
        for each in sent:
            asked = self.ask(each.request.model_copy(update={"id": next(self.ids)}))
            self.work(100)
            if (failure := self.replies[asked].failure) and each.identity in self.oracle.deleted:
                self.oracle.require(failure.error == "TurnForgotten", "erasure", failure)
                self.seen["erased"] += len(each.calls)
                continue
            self.oracle.require(not failure, "true results", failure)
            self.seen.update(self._kind(result) for result in each.report.results)
        self.privacy.check_remains()
        self.oracle.check_remains()

    def _unfinished(self, sent):
        self.wait(2)
        self.at_rest = True
        asked = [self.ask(self._about(Watch, each)) for each in sent if each.identity not in self.oracle.deleted]
        self.work(100)
        self.at_rest = False
        return [reply for each in asked if not _ended(reply := self.replies.get(each))]

    def _kind(self, result):
        return " ".join(filter(None, [result.status, result.code, result.duplicate and "duplicate", result.undo]))


def _ended(reply):
    results = reply and reply.report and reply.report.results
    return results and not any(
        result.status in (State.UNKNOWN, State.PENDING_APPROVAL, State.PENDING)
        or result.undo == "unknown"
        or (isinstance(result.output, dict) and result.output.get("unknown"))
        for result in results
    )
