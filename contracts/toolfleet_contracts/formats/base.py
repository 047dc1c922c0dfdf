"""What a provider format has to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.results import Result

Json = dict[str, Any]


@dataclass(slots=True)
class Proposal:
    """The calls in one model response."""

    format: str | None
    calls: list[Call]
    #: How the response ended, if it did not end cleanly. Then none of its calls may run.
    cut_off: str | None = None
    #: Items that need the client's answer and are not tool calls for the fleet.
    handed_back: list[Json] = field(default_factory=list)


class Format(Protocol):
    name: str

    def recognises(self, response: Any) -> bool: ...

    def read(self, response: Any) -> Proposal: ...

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]: ...

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        """One result for each call, in call order."""

    def notice(self, text: str) -> Json:
        """A message from the application to the model."""
