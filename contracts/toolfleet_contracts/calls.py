"""Tool calls: as code writes them, and as they travel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from toolfleet_contracts.codes import Problem


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call. `arguments` is a mapping, or JSON text exactly as a model wrote it."""

    name: str
    arguments: Mapping[str, Any] | str | None = None
    id: str | None = None
    #: The call as its provider wrote it, for what a result must repeat besides the id.
    echo: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


class ProposedCall(BaseModel):
    """A call on its way to a worker."""

    id: str
    name: str
    #: JSON text, unparsed, so that nothing between the model and the tool reinterprets it.
    arguments: str
    #: The positions of the calls that must succeed first.
    after: tuple[NonNegativeInt, ...] = ()
    #: Why the producer refused it. A worker believes a refusal, and never a pass.
    refusal: Problem | None = None


class ToolSpec(BaseModel):
    """A tool as a model sees it, in no provider's format."""

    name: str
    description: str
    parameters: dict[str, Any]
    effect: str = "write"
    destructive: bool = False
    #: Whether identical calls in one response each run.
    repeatable: bool = False
    tags: list[str] = []
