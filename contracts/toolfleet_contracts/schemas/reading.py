"""Reading values that do not fit a schema as they are, but have only one meaning under it."""

from typing import Any

from toolfleet_contracts.budget import Budget
from toolfleet_contracts.schemas.faults import MAX_FAULTS, Fault
from toolfleet_contracts.schemas.graph import Choice
from toolfleet_contracts.schemas.walk import Outcome, Walk


class Reading(Walk):
    """A walk that leaves out each property that is `null` where its schema forbids that.

    Strict mode sends `null` for an optional field that the model left out.
    """

    max_faults = MAX_FAULTS + 1
    drops_nulls = True

    def __init__(self, budget: Budget, max_width: float) -> None:
        super().__init__(budget, max_width)
        self.exact = Walk(budget, max_width)

    def _of_fitting_branches(self, choice: Choice, value: Any, fitting: list[Any], faults: list[Fault]) -> Outcome:
        if unchanged := [read for read in fitting if read is value]:
            return super()._of_fitting_branches(choice, value, unchanged, faults)
        return fitting[0], ()
