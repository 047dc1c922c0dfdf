"""Tools whose handler takes many calls at once."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from toolfleet_contracts import Actor, NextStep
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError

A = TypeVar("A")


@dataclass(frozen=True, slots=True)
class Batch:
    """A tool's batching option: up to `size` calls of one tenant, gathered for at most `wait` seconds."""

    size: int
    wait: float = 0.05

    def __post_init__(self) -> None:
        if not 1 <= self.size <= 10_000 or not 0 <= self.wait <= 3600:
            raise ValueError("A batch's size is 1 to 10,000, and its wait 0 to 3,600 seconds.")


@dataclass(slots=True, eq=False)
class BatchItem(Generic[A]):
    """One call in a batch.

    The handler answers it once, with `succeed`, `fail`, `retry` or `defer`. An unanswered write is `unknown`.
    """

    args: A
    actor: Actor
    #: The same for every attempt at this call, whichever batch it is in.
    idempotency_key: str = ""
    #: The output or an exception, in a one-item tuple so that an output of None counts as an answer.
    answer: tuple[Any] | None = field(default=None, repr=False)
    context: Context | None = field(default=None, repr=False)

    @property
    def ref(self) -> str:
        return self.idempotency_key

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the item's own turn."""
        return self.context.metadata if self.context else {}

    @property
    def completion_token(self) -> str:
        """The secret with which `client.complete` or `client.fail` ends this item."""
        return (self.context or Context(self.actor)).completion_token

    def succeed(self, output: Any = None) -> None:
        self._answer(output)

    def fail(self, code: str, message: str, next_step: NextStep | str = NextStep.DO_NOT_RETRY) -> None:
        """Report that this item changed nothing and is not to be retried."""
        self._answer(ToolError(code, message, next_step))

    def retry(self, after: float | None = None) -> None:
        """Report that this item changed nothing and should be retried in a later batch."""
        self._answer(Retry(after))

    def defer(self, job: Any = None, **options: Any) -> None:
        """Report that this item's work ends later. The options are those of `Deferred`."""
        self._answer(Deferred(job, **options))

    def _answer(self, answer: Any) -> None:
        if self.answer is not None:
            raise RuntimeError("This item has been answered already.")
        self.answer = (answer,)
