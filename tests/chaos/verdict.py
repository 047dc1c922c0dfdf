"""Compares the fleet's results with what the upstream saw."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.workload import CAP, READS
from toolfleet_contracts import TurnForgotten

FINAL = ("succeeded", "failed", "rejected", "cancelled")
RULES = (
    "duplicate effects",
    "calls without a result",
    "contradicted results",
    "results under another id",
    "budgets exceeded",
)


@dataclass
class Verdict:
    #: By rule, the operations that broke it.
    broken: dict = field(default_factory=lambda: {rule: [] for rule in RULES})
    statuses: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    #: For each kind of fault, the longest time from it until the turns in flight all had results.
    recovery: dict = field(default_factory=lambda: defaultdict(float))
    effects: int = 0
    #: The transactional calls whose database had not yet said what happened when the run ended.
    unknown_with_receipts: int = 0

    @property
    def violations(self):
        return {rule: names for rule, names in self.broken.items() if names}


def judge(verdict, bank, turns, first_results, client):
    duplicate, missing, contradicted, mislabelled, overspent = verdict.broken.values()
    duplicate += [name for counts in (bank.effects, bank.reversals) for name, count in counts.items() if count > 1]
    duplicate += [key for key, lists in bank.under_key.items() if len(lists) > 1]
    verdict.effects += bank.effects.total()
    budgeted = [call.arguments["name"] for turn in turns for call in turn.calls if call.name == "budgeted"]
    overspent += [name for name in dict.fromkeys(budgeted) if bank.effects[name]][CAP:]
    #: The results reported for each write operation. Calls that repeat one another share an operation.
    reported = defaultdict(list)
    for planned in turns:
        last = first = first_results.get(planned.number, [])
        with contextlib.suppress(TurnForgotten):
            last = [result.to_dict() for result in client.run(planned.calls, **planned.options, timeout=120).results]
        if not len(first) == len(last) == len(planned.calls):
            missing.append(planned.number)
            continue
        for call, early, late in zip(planned.calls, first, last, strict=True):
            name = call.arguments["name"]
            verdict.statuses[late["status"]] += 1
            # A bulk call's output may still change, as its unknown items are resolved.
            lasting = ["status"] if call.name == "bulk" else ["status", "output"]
            if early["status"] in FINAL and any(early[part] != late[part] for part in lasting):
                contradicted.append(name)
            for result in (early, late):
                about = result["message"] if result["code"] == "DECLINED" else result["output"]
                if result["call_id"] != call.id or (call.name != "bulk" and about and about.split()[0] != name):
                    mislabelled.append(name)
            if late["contradicted"]:
                contradicted.append(name)
            if call.name == "transactional" and late["status"] == "unknown":
                verdict.unknown_with_receipts += 1
            if call.name == "bulk":
                _judge_bulk(verdict, reported, late, client.items(late["ref"], actor=planned.actor, limit=1000), call)
            elif call.name not in READS:
                reported[name].append(late)
        if planned.merge == "all_or_nothing" and any(result["status"] != "succeeded" for result in last):
            contradicted += [
                r["ref"] for r in last if r["tool"] not in READS and r["status"] == "succeeded" and not r["undo"]
            ]
    for name in reported.keys() | bank.effects.keys():
        statuses, undos = {result["status"] for result in reported[name]}, {result["undo"] for result in reported[name]}
        truthful = statuses & {"succeeded", "unknown"} if bank.effects[name] else "succeeded" not in statuses
        if not truthful or ("unknown" not in undos and bool(bank.reversals[name]) != ("done" in undos)):
            contradicted.append(name)


def _judge_bulk(verdict, reported, result, items, call):
    counts = Counter(item.call.state.value for item in items)
    verdict.statuses += counts
    for item in items:
        reported[item.call.arguments["name"]].append(item.call.result.to_dict())
    if summary := result["output"]:
        if len(items) != call.arguments["size"]:
            verdict.broken["calls without a result"].append(result["ref"])
        if (summary["succeeded"], summary["unknown"]) != (counts["succeeded"], counts["unknown"]):
            verdict.broken["contradicted results"].append(result["ref"])
