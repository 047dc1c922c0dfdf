"""The turns of a chaos run, from a seed."""

import random
from dataclasses import dataclass, replace

from toolfleet_contracts import Actor, Call

BULK_SIZE = 30
#: How many calls to `budgeted` may take effect.
CAP = 12
READS = ("read", "cached")
_TOOLS = ["read", "idempotent", "write", "threaded", "ordered", "contended", "limited", "keyed", "approved", "verified",
          "batched", "batched_idempotent", "called_back", "polled", "transactional",
          "north", "south", "wrapped", "cached", "budgeted"]  # fmt: skip


@dataclass
class Planned:
    number: int
    actor: Actor
    calls: list[Call]
    merge: str

    @property
    def size(self):
        return sum(1 + call.arguments.get("size", 0) for call in self.calls)

    @property
    def options(self):
        return {
            "actor": self.actor,
            "conversation": f"c{self.number}",
            "turn": 1,
            "merge": self.merge,
            "priority": self.number % 4 // 2,
        }


def plan(seed, calls):
    """Plan turns that have at least this many calls in all, counting bulk items."""
    chance, turns, keyed, total = random.Random(seed), [], [], 0
    while total < calls:
        number = len(turns)
        actor = Actor(tenant=f"tenant-{number % 3}", id="user")
        merge = chance.choices(["collect", "fail_fast", "all_or_nothing", "quorum(2)"], [14, 2, 3, 1])[0]
        pool = {"all_or_nothing": ["undoable", "undoable", "read"], "quorum(2)": ["read"]}.get(merge, _TOOLS)
        if merge == "collect" and number % 10 == 0:  # such a turn starts before it is recorded
            pool = ["read"]
        made = []
        for position in range(chance.randint(1, 6)):
            tool = chance.choice(pool)
            behaviour = chance.choices(["ok", "declined", "busy", "silent"], [89, 5, 5, 1])[0]
            arguments = {"name": f"{chance.randrange(20):02}.{number}.{position}-{behaviour}"}
            if tool == "keyed":
                earlier = [name for tenant, name in keyed[-20:] if tenant == actor.tenant]
                if earlier and chance.random() < 0.5:
                    arguments["name"] = chance.choice(earlier)  # the model repeats itself
                keyed.append((actor.tenant, arguments["name"]))
            elif tool == "cached":  # few names, so that calls share results
                arguments["name"] = f"{chance.randrange(3):02}.shared-ok"
            elif merge == "collect" and chance.random() < 0.008:
                tool, arguments = "bulk", arguments | {"size": BULK_SIZE}
            # Ids repeat from turn to turn, as some providers' do.
            made.append(Call(tool, arguments, id=f"call_{position}"))
        if made[-1].name not in (*READS, "bulk") and chance.random() < 0.05:  # a gateway repeats a call
            made.append(replace(made[-1], id="call_again"))
        turns.append(Planned(number, actor, made, merge))
        total += turns[-1].size
    return turns
