"""How much a turn may hold. Producers check these before publishing, and workers check again."""

from collections.abc import Sequence

from pydantic import BaseModel, Field, PositiveInt

from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.errors import TurnTooLarge

MIB = 1024 * 1024


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


class InputLimits(BaseModel):
    max_argument_bytes: PositiveInt = MIB
    # The JSON parser itself stops at 200 levels.
    max_argument_depth: int = Field(default=64, ge=1, le=190)
    max_turn_calls: PositiveInt = 1000
    max_turn_bytes: PositiveInt = 8 * MIB

    def check_count(self, count: int) -> None:
        if count > self.max_turn_calls:
            raise TurnTooLarge(f"The turn has {count} calls; max_turn_calls is {self.max_turn_calls}.")

    def check_turn(self, calls: Sequence[ProposedCall]) -> None:
        self.check_count(len(calls))
        size = 0
        for call in calls:
            size += size_of(call.arguments)
        if size > self.max_turn_bytes:
            raise TurnTooLarge(f"The arguments take {size} bytes; max_turn_bytes is {self.max_turn_bytes}.")
