"""Publishing this worker's release, and keeping up with those of the other workers."""

import logging
import time

from toolfleet_contracts.text import digest
from toolfleet_workers.ledger import releases
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import teams
from toolfleet_workers.lifecycle.teams import Published
from toolfleet_workers.tools import catalog
from toolfleet_workers.tools.catalog import Listing, Release
from toolfleet_workers.tools.registry import Registry

log = logging.getLogger("toolfleet")

_WARN_EVERY = 60.0
_BUILT_IN = "toolfleet_workers.builtin."


class OwnRelease:
    """lasting: whether its tools are to stay listed when it has no worker. An embedded worker's do not."""

    def __init__(self, registry: Registry, database: Database, team: str | None, lasting: bool) -> None:
        self._registry = registry
        self._database = database
        self._team = team
        self._lasting = lasting
        release = Release(tools=list(map(Listing.of, registry.tools.values())), listeners=sorted(registry.listeners))
        self._body = release.model_dump_json()
        self.digest = digest(team or "", registry.app, str(lasting), self._body)
        registry.known.releases = {self.digest: release}
        self._warn_at = 0.0

    def publish(self) -> None:
        registry = self._registry
        new = Published(self.digest, self._team, registry.app, self._lasting, list(registry.tools), [])
        built_in = [name for name, tool in registry.tools.items() if str(tool.__module__).startswith(_BUILT_IN)]
        with self._database.transaction() as tx:
            registry.known.team = releases.publish(tx, registry.name, new, self._body, built_in)

    def keep_up(self, patience: float, draining: bool) -> None:
        with self._database.direct(patience=patience) as tx:
            others = {each.digest: each for each in releases.refresh(tx, self._registry)}
        if draining:
            return
        mine = others.pop(self.digest, None)
        if mine is None or teams.was_displaced(mine, others.values()):
            self.publish()
        if (names := self._registry.catalog.conflicts) and time.monotonic() > self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY
            log.warning("Workers differ in %s. %s", names, catalog.ADVICE)
