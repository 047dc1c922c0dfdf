"""Erasing, encrypting and rotating in the middle of a story. It has its own chance, so other stories stay the same."""

import contextlib
import random

from sqlalchemy import select

from tests.model.simulation import LEASE
from toolfleet_producers.encryption import Keyring, new_key
from toolfleet_workers.ledger import audit, bulk, forgetting, rotation, schema, turns
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.maintenance.cleaner import clean
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.personal_data import PersonalData

KEYS = [new_key(), new_key()]


class Privacy:
    def __init__(self, scenario, seed):
        self._scenario, self._chance = scenario, random.Random(seed)
        self._actions = [self.erase] * (seed % 3 == 1) + [self.change_keys] * (seed % 5 in (1, 3))
        #: The keys that new workers get, and the turns that must be gone in the end.
        self.keys, self._erased = None, set()

    @contextlib.contextmanager
    def remembering(self):
        """Gives the oracle a copy of each turn that is about to be deleted."""
        delete, oracle = forgetting._delete, self._scenario.oracle

        def remember(tx, heads):
            for turn in turns.load(tx, "model", [head.identity for head in heads]):
                oracle.require(turn.closed_at, "erasure", f"{turn.identity} is deleted while it is open")
                oracle.deleted[turn.identity] = (turn, audit.history(tx, turn))
                for ref in map(turn.ref, turn.calls):
                    oracle.deleted_items[ref] = [page.ref(item) for page, item in bulk.items(tx, ref, None, 0, 100)]
            delete(tx, heads)

        forgetting._delete = remember
        try:
            yield
        finally:
            forgetting._delete = delete

    def perhaps_act(self):
        if self._actions and self._chance.random() < 0.06:
            self._scenario.ledger.mishap = None
            self._chance.choice(self._actions)()

    def erase(self):
        scenario = self._scenario
        subject = Subject("acme", *self._chance.choice([("bob", None), ("ann", None), (None, "b"), (None, None)]))
        scenario.say(f"{subject} is erased")
        for turn in scenario.ledger.query(turns.load, "model", scenario.oracle.sent):
            if all(
                named in (None, own)
                for named, own in zip(subject, (turn.tenant, turn.actor_id, turn.conversation), strict=True)
            ):
                self._erased.add(turn.identity)
        registry, settings = scenario.workers[-1].fleet.registry, scenario.settings
        PersonalData(scenario.ledger, registry, settings, Caller.operating("officer")).erase(subject)

    def change_keys(self):
        scenario = self._scenario
        is_first, self.keys = not self.keys, ",".join(self._chance.sample(KEYS, 2))
        scenario.say("the ledger is encrypted" if is_first else "the keys are rotated")
        if is_first:
            teams = [worker.team for worker in scenario.workers]
            scenario.gone += scenario.workers + scenario.leaving
            scenario.leaving = []
            scenario.ledger.pass_time(LEASE + 1)
            scenario.workers = list(map(scenario.new_worker, teams))
            return
        scenario.gone += scenario.leaving
        scenario.leaving = []
        for _ in range(2):
            scenario.kill()
        scenario.wait(LEASE + 6)
        scenario.ledger.mishap = None
        list(rotation.rotate(scenario.ledger, "model", Keyring(self.keys)))

    def check_remains(self):
        ledger, oracle = self._scenario.ledger, self._scenario.oracle
        list(clean(ledger, "model", 30, None))
        with ledger.direct() as tx:
            found = tx.run(select(schema.turns.c.identity, schema.turns.c.parent)).all()
        left = [row for row in found if row.identity in self._erased or (row.parent or "")[:32] in self._erased]
        oracle.require(not left, "erasure", f"{left} are still there")
