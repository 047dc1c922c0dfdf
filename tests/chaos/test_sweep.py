"""The worker is killed at each step between a turn's arrival and its reply, for each effect."""

import pytest

from tests.chaos.harness import APP
from tests.chaos.sabotage import POINTS
from tests.chaos.upstream import Bank
from tests.support.servers import wait_until
from tests.support.turns import call, one

#: The kill points that leave a write claimed but without a result, each with the number of effects it has had.
IN_DOUBT = {POINTS[2]: 0, POINTS[3]: 0, POINTS[4]: 1, POINTS[5]: 1}


@pytest.mark.parametrize("effect", ["read", "idempotent", "write"])
def test_a_death_at_any_step_repeats_nothing_and_loses_nothing(deploy, effect):
    with Bank() as bank:
        fleet = deploy(APP, UPSTREAM=bank.port, SWEEP=1, TOOLFLEET_LEASE_SECONDS=1)
        client = fleet.client()
        fleet.start(2)
        for deaths, point in enumerate(POINTS, 1):
            (fleet.folder / point).touch()
            fleet.worker(wait=False)
            result = one(client, call(effect, name=point))
            wait_until(lambda deaths=deaths: sum(not worker.alive for worker in fleet.workers) == deaths)
            if effect == "write" and point in IN_DOUBT:
                assert (point, result.status, bank.effects[point]) == (point, "unknown", IN_DOUBT[point])
            else:
                assert (result.status, result.output, bank.effects[point]) == ("succeeded", point, effect != "read")
