"""Checks the fleet's guarantees against what the upstream saw.

The ledger is read only to learn which call repeats which, what a bulk call's items are, and what the fleet reports for
a call.
"""

import json
from dataclasses import dataclass, field

from sqlalchemy import select

from tests.model import app
from tests.model.simulation import Clock
from toolfleet_contracts import NotFound, State
from toolfleet_contracts.identity import make_ref, split_ref, turn_identity
from toolfleet_contracts.states import FINAL, NO_EFFECT
from toolfleet_workers.ledger import audit, bulk, schema, turns

SECRET = "hush-"
_DENIALS = ("changed nothing", "nothing changed", "did not run", "has not run")


class Violation(Exception):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


@dataclass
class Sent:
    """A turn as the orchestrator knows it."""

    request: object
    #: Each call's tool and arguments.
    calls: list
    #: The refs of the writes that had been reported as done when it was sent.
    after_writes: set
    #: The newest report in which every call had a result.
    report: object = None
    identity: str = field(init=False)
    at: float = field(default_factory=lambda: Clock.now)

    def __post_init__(self):
        asked = self.request
        self.identity = turn_identity("model", asked.actor.tenant, asked.conversation, asked.turn, asked.dry_run)

    def ref(self, position):
        return make_ref(self.identity, position)

    def conflict(self, one, other):
        (first, its), (second, theirs) = self.calls[one], self.calls[other]
        overlap = its["thing"] == theirs["thing"] or not app.WITHOUT_RESOURCE.isdisjoint([first, second])
        return overlap and not first == second == "read"

    def dependencies(self, position):
        return {each for one in self.request.calls[position].after for each in (one, *self.dependencies(one))}


class Oracle:
    def __init__(self, ledger, upstream):
        self._ledger, self._upstream = ledger, upstream
        upstream.on_request, upstream.on_effect = self._guarded(self._on_request), self._guarded(self._on_effect)
        upstream.on_job = self._guarded(self._on_job)
        self.sent, self.violations, self._entered = {}, [], set()
        #: When each actor's last request under the rate arrived.
        self._paced_at = {}
        #: For each call's ref, its approvers, each with the call as they saw it.
        self.approvals = {}
        #: Each confirmed call's ref with its amount, and the tool and tenant that an operator has stopped, and when.
        self.confirmed, self.stopped = set(), None
        #: Each deleted turn with its history, and the items of its calls.
        self.deleted, self.deleted_items = {}, {}
        self.early_reads = 0

    def require(self, holds, rule, detail):
        if not holds:
            raise Violation(rule, detail)

    def _guarded(self, check):
        """Wrap a check so that it records its violation. It runs inside a handler, where the worker would catch it."""

        def guarded(*args):
            try:
                check(*args)
            except Exception as error:
                self.violations.append(error)

        return guarded

    def stored(self, ref):
        identity, position = split_ref(ref)
        try:
            return self._ledger.query(turns.load_call, "model", ref)
        except NotFound:
            turn = self.deleted[identity][0]
            return turn, turn.calls[position]

    def _subjects(self, ref):
        """The refs whose effects a call stands for: its own, its original's, or its items'."""
        _, call = self.stored(ref)
        if call.duplicate_of:
            return [] if call.state is State.CANCELLED else self._subjects(call.duplicate_of)
        if call.tool not in app.CHILDREN:
            return [ref]
        return [subject for item in self._items(ref) for subject in self._subjects(item)]

    def _items(self, ref):
        with self._ledger.direct() as tx:
            return self.deleted_items.get(ref) or [turn.ref(call) for turn, call in bulk.items(tx, ref, None, 0, 100)]

    def _place(self, ref):
        """The turn that was sent, and the position in it of this call or of its bulk call."""
        identity, position = split_ref(self.stored(ref)[0].parent or ref)
        return self.sent[identity], position

    def _on_request(self, request):
        if request.verb == "undo":
            self.require(request.ref in self._upstream.effects, "true results", f"{request} has nothing to undo")
            return
        identity = split_ref(request.ref)[0]
        if self._ledger.query(turns.never_sent, [identity]):
            self._on_early(request, self.sent[identity])
            return
        sent, position = self._place(request.ref)
        self.require(request.verb == "read" or not sent.request.dry_run, "admission", f"{request} in a dry run")
        if self.stored(request.ref)[1].state is not State.CANCELLED:
            self._check_order(request, sent, position)
        if not (request.idempotent and request.ref in self._entered):
            self._check_admission(request, sent.ref(position))
        self._entered.add(request.ref)
        if request.verb != "read" and request.tool not in app.WITHOUT_RESOURCE:
            self._check_resource(request)
        if (
            self.stopped
            and (stopped := self.stopped)[0] in (None, request.tool)
            and stopped[1] in (None, request.actor.tenant)
        ):
            claimed_at = max(each.at.timestamp() for each in self._history(request.ref) if each.what == "running")
            self.require(claimed_at < stopped[2], "limits", f"{request} was claimed while it was stopped")
        if request.tool == "paced":
            since = Clock.now - self._paced_at.get(request.actor, 0)
            self.require(since > 0.9 * app.PACE, "limits", f"{request} came {since:.3f} s after the last")
            self._paced_at[request.actor] = Clock.now

    def _on_early(self, request, sent):
        """Only reads that nothing orders or stops may start before their turn is recorded."""
        self.early_reads += 1
        is_free = all(call.name == "read" and not call.after for call in sent.request.calls)
        self.require(is_free and not sent.request.dry_run, "admission", f"{request} has no committed claim")
        if (stopped := self.stopped) and stopped[0] in (None, "read") and stopped[1] in (None, request.actor.tenant):
            self.require(sent.at < stopped[2], "limits", f"{request} was started while it was stopped")

    def _history(self, ref):
        turn, call = self.stored(ref)
        with self._ledger.direct() as tx:
            history = audit.history(tx, turn) or self.deleted[turn.identity][1]
        return [entry for entry in history if entry.position == call.position]

    def _on_job(self, request):
        self.require(request.ref not in self._upstream.jobs, "no write twice", request)

    def _check_resource(self, request):
        for job in self._upstream.jobs.values():
            if (job.actor.tenant, job.arguments["thing"]) == (request.actor.tenant, request.arguments["thing"]):
                pending = self.stored(job.ref)[1].state is State.PENDING
                self.require(not pending, "order", f"{request} uses the resource of {job}, which is pending")

    def _check_order(self, request, sent, position):
        dependencies = sent.dependencies(position)
        for earlier in range(position):
            if earlier not in dependencies and not sent.conflict(earlier, position):
                continue
            subjects = self._subjects(sent.ref(earlier))
            for subject in subjects:
                call = self.stored(subject)[1]
                known = call.state in FINAL and call.undo != "unknown"
                self.require(known, "order", f"{request} is behind {subject}, which is {call.state}")
            if earlier in dependencies and sent.calls[earlier][0] != "read" and not sent.request.dry_run:
                done = subjects and all(map(self._upstream.stands, subjects))
                self.require(done, "order", f"{request} depends on call {earlier}, which is not done")

    def _check_admission(self, request, asked_as):
        if request.tool == "again":
            self.require(request.arguments["amount"] == 1, "admission", f"{request} was not authorized")
        if request.tool == "vetted":
            amount = request.arguments["amount"]
            people = {who.id for who, view in self.approvals.get(asked_as, ()) if view.arguments["amount"] == amount}
            self.require(len(people) > 1, "approval", f"{request} was approved by {people}")
            self.require(amount == 1 or (asked_as, amount) in self.confirmed, "approval", f"{request} is unconfirmed")
        if request.tool == "keyed" and request.deploy.keyed_needs_role:
            self.require("staff" in request.actor.roles, "admission", f"{request} lacks its role")
        if roles := request.deploy.approvers(request.tool):
            approvals = self.approvals.get(asked_as, ())
            seen = [view for approver, view in approvals if roles & approver.roles]
            self.require(seen, "approval", f"{request} was not approved by one of {roles}")
            if to := request.arguments.get("to"):
                shown = f"{seen[-1].arguments_json} {seen[-1].preview}"
                self.require(f'"{to}"' in shown, "approval", f"{request} was approved as {shown}")

    def _on_effect(self, request):
        upstream = self._upstream
        if request.verb == "undo":
            self.require(not upstream.reversals[request.ref], "no write twice", request)
            return
        self.require(request.ref not in upstream.effects, "no write twice", request)
        if request.tool == "budgeted":
            others = [
                each for each in upstream.effects.values() if each.tool == "budgeted" and upstream.stands(each.ref)
            ]
            spent = sum(
                each.arguments["amount"] for each in (*others, request) if each.actor.tenant == request.actor.tenant
            )
            self.require(spent <= app.CAP, "limits", f"{request} brings the spending to {spent}")
        if self.stored(request.ref)[1].versions:  # an approver has made it another call
            return
        sent, position = self._place(request.ref)
        for other in upstream.effects.values():
            if (other.tool, other.actor.tenant) != (request.tool, request.actor.tenant):
                continue
            if request.tool in app.KEYED:
                same = other.arguments["thing"] == request.arguments["thing"] and upstream.stands(other.ref)
                twice = same and (request.tool != "personal" or other.actor == request.actor)
            elif (other.arguments, other.actor) == (request.arguments, request.actor):
                twice = self._repeats(sent, position, request, other)
            else:
                twice = False
            self.require(not twice, "no write twice", f"{request} repeats {other.ref}")

    def _repeats(self, sent, position, request, other):
        """Whether a write without a key is one that must not have run."""
        theirs, earlier = self._place(other.ref)
        if theirs is not sent:
            in_doubt = self.stored(other.ref)[1].state is State.UNKNOWN
            return in_doubt and theirs.request.conversation == sent.request.conversation
        first, last = sorted([earlier, position])
        between = [each for each in range(first + 1, last) if sent.calls[each] not in (sent.calls[last],)]
        excused = any(sent.conflict(each, last) and sent.calls[each][0] != "read" for each in between)
        return sent.calls[first] == sent.calls[last] and request.tool != "again" and not excused

    def check_report(self, report, at_rest=False):
        """Check a turn's report. `at_rest` means that no work is left, so nothing in the report may be out of date."""
        sent = self.sent[report.identity]
        self.require(SECRET not in report.model_dump_json(), "secrets", report)
        self.require(len(report.results) == len(sent.calls), "every call ends", report)
        if sent.report and sent.report.revision > report.revision:
            return
        for position, result in enumerate(report.results):
            if sent.report and (before := sent.report.results[position]).status in FINAL:
                unchanged = before.status == result.status and (before.undo in (result.undo, "unknown"))
                self.require(unchanged, "true results", f"{before} became {result}")
            if sent.calls[position][0] != "read":
                self._check_result(sent, position, result, at_rest)
            elif result.cached and isinstance(result.output, dict):
                self._check_cached(sent, position, result)
        sent.report = report
        self._check_outcome(sent, report)

    def effects_reported(self):
        return {r.ref for sent in self.sent.values() if sent.report for r in sent.report.results if r.ok}

    def _check_cached(self, sent, position, result):
        """A shared result is this actor's, and was read after every write that the call had to follow."""
        theirs, earlier = self._place(result.output["receipt"])
        same = (theirs.request.actor, theirs.calls[earlier]) == (sent.request.actor, sent.calls[position])
        self.require(same, "true results", f"{result} is of another call")
        followed = sent.after_writes | {sent.ref(each) for each in range(position) if self._went_well(sent.ref(each))}
        subject = (sent.request.actor.tenant, sent.calls[position][1]["thing"])
        for write in list(self._upstream.effects.values())[result.output["effects_before"] :]:
            concerns = (write.actor.tenant, write.arguments["thing"]) == subject and write.tool != "anywhere"
            self.require(not (concerns and write.ref in followed), "true results", f"{result} is older than {write}")

    def _went_well(self, ref):
        return self.stored(ref)[1].state is State.SUCCEEDED

    def _check_result(self, sent, position, result, at_rest):
        upstream, (tool, arguments), ref = self._upstream, sent.calls[position], result.ref

        def true(holds, what):
            self.require(holds, "true results", f"{what}: {ref} {tool}({arguments}) says {result.text()}")

        original = self.stored(ref)[1].duplicate_of or ref
        told = (result.message or "").lower()
        if result.status in NO_EFFECT or any(denial in told for denial in _DENIALS):
            true(upstream.effects.keys().isdisjoint([ref, *self._items(ref)]), "it took effect")
            true(not any(job.ref == ref for job in upstream.open_jobs), "its job goes on")
        true(not result.contradicted, "nothing has contradicted it")
        if result.status is State.FAILED:
            true(not any(map(upstream.stands, self._subjects(ref))), "its original took effect")
        if at_rest and self.stored(ref)[1].state is State.PENDING_APPROVAL:
            true(self.stored(original)[1].reported is State.PENDING_APPROVAL, "its original no longer waits")
        if tool in app.CHILDREN:
            if isinstance(result.output, dict):
                self._check_summary(original, result, at_rest, true)
        elif result.status is State.SUCCEEDED:
            effect = upstream.effects.get(original)
            true(effect and effect.actor == sent.request.actor, "nothing was done for this actor")
            if versions := self.stored(original)[1].versions:
                arguments = json.loads(json.loads(versions)[-1])
                true(f'"amount":{arguments["amount"]}' in result.message, "it does not tell of its edit")
            true(effect.tool == tool and effect.arguments.items() >= arguments.items(), "something else was done")
            true(
                not isinstance(result.output, dict) or result.output["receipt"] == original,
                "it is another call's output",
            )
            if result.undo != "unknown":
                true(upstream.stands(original) != ("undone, because" in result.text()), "it is wrong about its undo")
            true(not result.undo or original.startswith(sent.identity), "another turn undid it")

    def _check_summary(self, ref, result, at_rest, true):
        summary = result.output
        done = sum(any(map(self._upstream.stands, self._subjects(item))) for item in self._items(ref))
        true(summary["succeeded"] <= done <= summary["succeeded"] + summary["unknown"], f"{done} items took effect")
        counted = sum(summary[name] for name in ("succeeded", "failed", "cancelled", "unknown"))
        true(counted == summary["total"] == len(app.BULK_ITEMS), "its counts do not add up")
        # A duplicate keeps its last counts if its original is erased in the moment that its last item is settled.
        if at_rest and not (result.duplicate and summary["unknown"] and split_ref(ref)[0] in self.deleted):
            unknown = sum(self.stored(item)[1].state is State.UNKNOWN for item in self._items(ref))
            true(unknown or (result.status is State.SUCCEEDED) == bool(done), "it does not follow its items")
            true(summary["unknown"] == unknown, f"{unknown} items are unknown")

    def _check_outcome(self, sent, report):
        writes = [r for r, (tool, _) in zip(report.results, sent.calls, strict=True) if tool != "read"]
        stands = self._upstream.stands
        if report.outcome == "complete" and not (sent.request.dry_run or sent.request.merge.startswith("quorum")):
            for result in writes:
                subjects = self._subjects(result.ref)
                self.require(subjects and all(map(stands, subjects)), "true results", f"complete without {result}")
        if sent.request.merge == "all_or_nothing" and report.outcome in ("failed", "partial"):
            for result in writes:
                owned_up = report.outcome == "partial" and (result.undo or result.status is State.UNKNOWN)
                self.require(owned_up or not stands(result.ref), "all or nothing", f"{result.ref} was left behind")

    def check_remains(self):
        """Check that the ledger keeps no secrets and no holds. Call this once every turn has closed."""
        with self._ledger.direct() as tx:
            for table in schema.metadata.sorted_tables:
                rows = [json.dumps(list(row), default=str) for row in tx.run(select(table))]
                leaks = [row for row in rows if SECRET in row]
                self.require(not leaks, "secrets", f"{table.name} holds {leaks[:1]}")
                if table is schema.budgets:
                    paid = [each for each in self._upstream.effects.values() if each.tool == "budgeted"]
                    spent = sum(each.arguments["amount"] for each in paid if self._upstream.stands(each.ref))
                    self.require(sum(int(row.spent) for row in tx.run(select(table))) == spent, "limits", rows)
                self.require(table is not schema.holds or not rows, "every call ends", f"still held: {rows}")
