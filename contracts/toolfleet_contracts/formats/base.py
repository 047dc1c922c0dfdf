"""What a provider format has to do, and what the formats share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jiter

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.errors import InvalidRequest
from toolfleet_contracts.formats.images import ImageLimits
from toolfleet_contracts.results import Image, Result

Json = dict[str, Any]

NO_FINISH = "it has no finish reason"
STREAM_ERROR = "the provider sent an error"
OPEN_CALL = "a call was never closed"
NO_CALL = "its finish reason says that it has tool calls, and it has none"

#: The finish reasons that announce a call, in any provider's words: gateways pass them on.
CALLS_FOLLOW = frozenset({"tool_calls", "tool_use", "function_call"})
#: The finish reasons of a complete response.
CLEAN = CALLS_FOLLOW | {"stop", "end_turn", "eos"}
#: The provider's own finish reasons that mean cut off. A gateway may send one beside a clean reason of its own.
NATIVE_CUTS = frozenset(
    {
        "length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded",
        "incomplete", "content_filter", "safety", "refusal", "error", "malformed_function_call",
    }
)  # fmt: skip


@dataclass(slots=True)
class Proposal:
    """The calls in one model response."""

    format: str | None
    calls: list[Call]
    #: How the response ended, if it did not end cleanly. Then none of its calls may run.
    cut_off: str | None = None
    #: Items that need the client's answer and are not tool calls for the fleet.
    handed_back: list[Json] = field(default_factory=list)
    #: The model's own messages, to add to the history. Each call's `echo` is an object inside them, not a copy.
    said: list[Json] = field(default_factory=list, repr=False)
    #: Each call's index in the stream, if the format has such indexes.
    indexes: Sequence[object] = field(default=(), repr=False, compare=False)
    #: The response with its repeats and placeholders, if it had any. The ledger may hold the turn in that form.
    literal: "Proposal | None" = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class CallFields:
    """Where a format keeps the parts of a call, and what it takes there in a request."""

    id: str
    name: str
    arguments: str
    #: The field that holds the name and the arguments, if they are not beside the id.
    inside: str | None = None
    #: Whether the arguments are JSON text, and not an object.
    as_text: bool = False
    #: If false, results pair by order, and a call that came without an id goes back without one.
    needs_id: bool = True
    optional_arguments: bool = False
    id_pattern: str = r"(?s).+"
    #: Fields that a request must have, and that some servers leave out of a response.
    constants: Mapping[str, str] = field(default_factory=dict)

    def body(self, item: Mapping[str, Any]) -> Any:
        return item[self.inside] if self.inside else item

    def with_arguments(self, item: Mapping[str, Any], arguments: object) -> Json:
        body = {**self.body(item), self.arguments: arguments}
        return {**item, self.inside: body} if self.inside else body


class Format(Protocol):
    name: str
    call_fields: CallFields
    image_limits: ImageLimits

    def recognises(self, response: Json) -> bool: ...

    def recognises_event(self, event: Json) -> bool: ...

    def read(self, response: Json, choice: int | None) -> Proposal: ...

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal: ...

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]: ...

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        """One result for each call, in call order."""

    def notice(self, text: str) -> Json:
        """A message from the application to the model."""


class Malformed(Exception):
    """A response breaks its format's rules. The message quotes nothing from it."""


def call_of(name: Any, arguments: Any, call_id: Any, item: Json) -> Call:
    """Build a `Call` from a provider's fields. One without a name is kept, so that it gets a refusal as its result."""
    if isinstance(call_id, int):
        call_id = str(call_id)
    if not isinstance(name, str | None) or not isinstance(call_id, str | None):
        raise Malformed("a call's name and id must be strings")
    return Call(name or "", arguments, call_id or None, item)


def as_value(arguments: Any) -> Any:
    """For formats whose arguments are a JSON value: encode a string, so that it is not mistaken for JSON text."""
    return to_text([arguments])[1:-1] if arguments and isinstance(arguments, str) else arguments


def for_history(text: str) -> Json:
    """Streamed arguments as an object for the history, or `{}` if they are broken. Validation uses the raw text."""
    try:
        value = jiter.from_json(to_text(text).encode(), allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def unclean(reasons: Iterable[object], clean: frozenset[str]) -> str | None:
    """The first finish reason that is missing or not in `clean`, and so means that the response was cut off."""
    for reason in reasons:
        if not reason:
            return NO_FINISH
        if str(reason).lower() not in clean:
            return str(reason)
    return None


def ending(reason: object, proposal: Proposal) -> str | None:
    """How a response with this finish reason was cut off, if it was. A stop sequence may have ended a call early."""
    if proposal.calls or proposal.handed_back:
        return unclean([reason], CLEAN)
    return NO_CALL if str(reason).lower() in CALLS_FOLLOW else unclean([reason], CLEAN | {"stop_sequence"})


def chosen(alternatives: Mapping[int, Proposal], choice: int | None, format: str) -> Proposal:
    """The choice to run. If a response has several choices and any has calls, the caller must name one."""
    if choice is not None:
        if choice not in alternatives:
            raise InvalidRequest(f"The response has no choice {choice}; it has {sorted(alternatives)}.")
        return alternatives[choice]
    if len(alternatives) > 1 and any(each.calls or each.handed_back for each in alternatives.values()):
        raise InvalidRequest(
            f"The response has {len(alternatives)} choices, and only one may run. "
            "Pass formats.read(response, choice=0), with the one that goes into the history."
        )
    return next(iter(alternatives.values()), Proposal(format, [], NO_FINISH))


def only_one(starts: int) -> None:
    """Refuse a list of events in which more than one response starts."""
    if starts > 1:
        raise Malformed("the events are from more than one response")


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"
