"""This worker's lease: a row in the ledger that says it is alive. Its claims are void once the lease has run out.

The lease is renewed from a thread of its own, so that no handler can hold it up.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection

from toolfleet_workers.ledger import encryption, leases
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.errors import LedgerBlocked
from toolfleet_workers.ledger.leases import Peer
from toolfleet_workers.ledger.payloads import EncryptingCodec
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.publishing import OwnRelease
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry

log = logging.getLogger("toolfleet")


class Lease:
    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        database: Database,
        observers: Observers,
        name: str,
        queues: Collection[str],
        release: OwnRelease,
    ) -> None:
        self._registry = registry
        self._settings = settings
        self._database = database
        self._observers = observers
        self._queues = sorted(queues)
        self._release = release
        self._made_at = time.monotonic()
        self.name = name
        #: The lease's id, and until when it certainly holds on the monotonic clock. One tuple, so both change at once.
        self._state = ("", 0.0)
        self._in_touch_since: float | None = None
        #: The other live workers.
        self.peers: list[Peer] = []
        self.held_lanes: Collection[str] = ()
        self.draining = False
        #: When renewing the lease last worked, or failed only because the ledger was away.
        self.sound_at = time.monotonic()
        self._stopping = False
        self._nudge = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def id(self) -> str:
        return self._state[0]

    def holds(self, worker: str) -> bool:
        """Whether claims made under this id are certainly still this worker's."""
        current, until = self._state
        return worker == current and time.monotonic() < until

    @property
    def peers_publish(self) -> bool:
        """Whether no other worker is of a version that knows nothing of releases, teams and caches."""
        return all(peer.release for peer in self.peers)

    @property
    def is_known_to_all(self) -> bool:
        """Whether every other worker has certainly read this one's release."""
        had_time = time.monotonic() > self._made_at + self._settings.lease_seconds
        return all(peer.release == self._release.digest or (had_time and peer.release) for peer in self.peers)

    def start(self, on_beat: Callable[[], None]) -> None:
        self.beat()
        self.sound_at = self._made_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=[on_beat], name="toolfleet-lease", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Tells the other workers at once that this one claims nothing more."""
        self.draining = True
        self._nudge.set()

    def resign(self) -> None:
        """Gives the lease up, so that other workers recover what is still claimed without waiting for it to run out."""
        self._stopping = True
        self._nudge.set()
        if self._thread:
            self._thread.join(5)
        worker, self._state = self.id, ("", 0.0)
        try:
            with self._database.direct(patience=2) as tx:
                leases.resign(tx, worker)
        except LedgerUnavailable as error:
            log.warning("%s", error)

    def refresh_peers(self, tx: Tx) -> list[Peer]:
        self.peers = [peer for peer in leases.peers(tx, self._registry.name) if peer.id != self.id]
        return self.peers

    def _run(self, on_beat: Callable[[], None]) -> None:
        period = self._settings.lease_seconds / 3
        while True:
            self._nudge.wait(period if self._in_touch_since else min(period, 0.25))
            self._nudge.clear()
            if self._stopping:
                return
            try:
                self.beat()
                on_beat()
            except Exception as error:
                self._in_touch_since = None
                if not isinstance(error, LedgerUnavailable):
                    self._observers.raised(error, Place("lease"))
                    continue
            self.sound_at = time.monotonic()

    def beat(self) -> None:
        """Renew the lease, or take a new one, and learn of the other workers."""
        seconds, began, worker = self._settings.lease_seconds, time.monotonic(), self.id
        patience = max(seconds / 3, 1)
        try:
            with self._database.transaction(patience=patience) as tx:
                if not (worker and leases.renew(tx, worker, seconds, self.draining, self.held_lanes)):
                    worker = self._register(tx)
        except LedgerBlocked:
            if self.holds(worker):
                raise
            # Someone has locked the row of a lease that has now run out, so it takes a new row to go on.
            began = time.monotonic()
            with self._database.transaction(patience=patience) as tx:
                worker = self._register(tx)
        if self.id not in ("", worker):
            log.warning("This worker's lease ran out. Its calls have passed to others.")
        if began > self._state[1]:
            self._in_touch_since = None
        self._state = (worker, began + seconds)
        self._in_touch_since = self._in_touch_since or began
        with self._database.direct(patience=patience) as tx:
            # After an outage every lease has run out. Live workers get the time to renew theirs.
            if began - self._in_touch_since >= seconds / 2:
                leases.reap(tx, self._registry.name)
            self.refresh_peers(tx)
        if (
            (keyring := self._settings.keyring)
            and isinstance(tx.codec, EncryptingCodec)
            and tx.codec.writing != keyring.first
        ):
            with self._database.transaction(patience=patience) as tx:
                encryption.write_with_first(tx, self._registry.name, keyring)
        self._release.keep_up(patience, self.draining)

    def _register(self, tx: Tx) -> str:
        fleet, settings = self._registry.name, self._settings
        tools = sorted({*self._registry.tools, *self._given_names()})
        queues = {name: [tool.options.queue] for name, tool in self._registry.tools.items()}
        me = Peer(f"{fleet}|{self.name}|{secrets.token_hex(4)}", self._queues, tools, queues, self._release.digest)
        encryption.lock(tx, fleet, shared=True)
        encryption.require_keys(tx, fleet, keyring := settings.keyring)
        first_key = keyring.first if keyring else None
        leases.register(
            tx, fleet, me, self.name, settings.concurrency, settings.lease_seconds, self.draining, first_key
        )
        return me.id

    def _given_names(self) -> list[str]:
        return [tool.given_name for tool in self._registry.tools.values()]
