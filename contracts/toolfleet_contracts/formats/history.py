"""What a turn adds to the history. Whatever came in, the provider must accept it in the next request."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from toolfleet_contracts.arguments import canonical, to_text
from toolfleet_contracts.calls import Call
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.formats.base import CallFields, Format, Json, Proposal, for_history
from toolfleet_contracts.formats.images import within_limits
from toolfleet_contracts.results import Result

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_DROPPED = object()
#: Anything nested deeper becomes null, since copying it could exhaust the stack. Valid arguments end at 200 levels.
_DEEPEST = 220


def result_messages(format: Format, calls: Sequence[Call], results: Sequence[Result]) -> list[Json]:
    answered = list(zip(calls, within_limits(results, format.image_limits), strict=True))
    return list(map(encodable, format.messages(answered))) if answered else []


def history(format: Format, proposal: Proposal, results: Sequence[Result], make_id: Callable[[int], str]) -> list[Json]:
    """A copy of the model's messages, and then the results. `make_id` gives an id for the call at a position."""
    fields, calls, answers, used = format.call_fields, [], [], set()
    for position, (call, result) in enumerate(zip(proposal.calls, results, strict=True)):
        if result.call_id in used or not re.fullmatch(fields.id_pattern, result.call_id):
            result = result.model_copy(update={"call_id": make_id(position)})
        used.add(result.call_id)
        calls.append(_mended(call, result.call_id, fields))
        answers.append(result)
    said = with_items(proposal.said, [(old.echo, new.echo) for old, new in zip(proposal.calls, calls, strict=True)])
    return [*map(encodable, said), *result_messages(format, calls, answers)]


def with_items(said: list[Json], changes: Iterable[tuple[Mapping[str, Any], Mapping[str, Any] | None]]) -> list[Json]:
    """A copy of messages in which each old item is replaced by its new one, or removed if that is None.

    Items are found by identity. One object may be in the messages twice, and then its changes apply in order.
    """
    waiting: defaultdict[int, deque[object]] = defaultdict(deque)
    for old, new in changes:
        waiting[id(old)].append(_DROPPED if new is None else new)

    def copied(node: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            return None
        if queue := waiting.get(id(node)):
            return queue.popleft()
        if isinstance(node, list):
            return [item for each in node if (item := copied(each, depth + 1)) is not _DROPPED]
        if isinstance(node, dict):
            members = {name: copied(value, depth + 1) for name, value in node.items()}
            return _DROPPED if any(value is _DROPPED for value in members.values()) else members
        return node

    return list(copied(said, 0))


def encodable(value: Any, depth: int = 0) -> Any:
    """A copy that JSON in UTF-8 can carry: a lone surrogate becomes U+FFFD, and NaN and infinity become null."""
    if depth > _DEEPEST:
        return None
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {encodable(name): encodable(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list):
        return [encodable(item, depth + 1) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _mended(call: Call, call_id: str, fields: CallFields) -> Call:
    name = _NOT_IN_A_NAME.sub("_", call.name[:64]) or "unnamed"
    echo = fields.with_arguments(call.echo, _arguments(call, fields))
    if call.arguments is None and fields.optional_arguments:
        echo = dict(call.echo)
    echo |= {key: value for key, value in fields.constants.items() if not echo.get(key)}
    fields.body(echo)[fields.name] = name
    if call.id or fields.needs_id:
        echo[fields.id] = call_id
    else:
        echo.pop(fields.id, None)
    return replace(call, name=name, echo=echo)


def _arguments(call: Call, fields: CallFields) -> Json | str:
    """The arguments as they came, or an empty object if they are not a JSON object: servers parse the history."""
    given = fields.body(call.echo).get(fields.arguments)
    try:
        text = to_text(call.arguments)
        if text.startswith('"'):  # the whole object in quotes
            text = to_text(for_history(f'{{"all":{text}}}').get("all"))
        canonical(parsed := for_history(text))
    except (Refused, RecursionError):
        parsed = {}
    if fields.as_text:
        return text if parsed else "{}"
    return given if parsed and isinstance(given, dict) else parsed
