"""A call that a gateway sent more than once is one call.

Two calls are the same only if they share a label: an id, or, where one has no id, an index in the stream. Equal calls
that share neither may be meant, like three rolls of a die, and are left to the worker's rule for duplicates.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.calls import Call
from toolfleet_contracts.formats.base import CallFields, Json, Proposal, for_history
from toolfleet_contracts.formats.history import with_items

_first_value = json.JSONDecoder().raw_decode
_EMPTY = "{}"
#: What SDKs and gateways write where a call has no id.
_NO_ID = frozenset({"null", "None", "undefined"})


def real_id(call_id: object) -> object:
    return None if isinstance(call_id, str) and call_id in _NO_ID else call_id


def without_repeats(proposal: Proposal, fields: CallFields, streamed: bool) -> Proposal:
    """The proposal with each call once. If that changes anything, the one given becomes its `literal`."""
    calls: list[Call | None] = [_tidied(call, fields, streamed) for call in proposal.calls]
    _merge_repeats(calls, proposal.indexes, fields)
    handed_back = _first_of_each(proposal.handed_back)
    if all(new is old for new, old in zip(calls, proposal.calls, strict=True)) and None not in handed_back:
        return proposal
    changes = [(old.echo, new.echo if new else None) for old, new in zip(proposal.calls, calls, strict=True)]
    return replace(
        proposal,
        calls=[call for call in calls if call],
        handed_back=[item for item in handed_back if item],
        said=with_items(proposal.said, [*changes, *zip(proposal.handed_back, handed_back, strict=True)]),
        indexes=(),
        literal=proposal,
    )


def _tidied(call: Call, fields: CallFields, streamed: bool) -> Call:
    if call.id and not real_id(call.id):
        call = replace(call, id=None, echo={key: value for key, value in call.echo.items() if key != fields.id})
    if streamed and isinstance(call.arguments, str) and (text := _once(call.arguments)) != call.arguments:
        echo = fields.with_arguments(call.echo, text if fields.as_text else for_history(text))
        call = replace(call, arguments=text, echo=echo)
    return call


def _once(text: str) -> str:
    """A stream's joined arguments without a placeholder `{}`, and without whole copies of themselves."""
    if not text.isascii():  # the halves of a surrogate pair may have come in two fragments
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    first, meaning, at = None, _EMPTY, len(text) - len(text.lstrip())
    while text.startswith("{", at):
        try:
            end = _first_value(text, at)[1]
        except (ValueError, RecursionError):
            return text[at:] if first else text  # a copy that is broken or cut stands for the call
        if first is None and not text[end:].strip():
            return text
        if meaning == _EMPTY:
            first, meaning = text[at:end], _meaning(text[at:end])
        elif _meaning(text[at:end]) not in (meaning, _EMPTY):
            return text
        at = end
        while text[at : at + 1].isspace():
            at += 1
    return first if first and at == len(text) else text


def _meaning(arguments: object) -> str:
    """Text that is equal for arguments which differ only in spacing and in the order of their keys."""
    text = to_text(arguments or _EMPTY)
    try:
        # A number stays text, and a repeated key stays, so that nothing is equal by rounding or by omission.
        value = json.loads(text, parse_float=lambda digits: {"digits": digits}, object_pairs_hook=_by_key)
    except (ValueError, RecursionError):
        return text
    return repr(value) if value not in ((), None) else _EMPTY


def _by_key(pairs: list[tuple[str, object]]) -> tuple[tuple[str, object], ...]:
    return tuple(sorted(pairs, key=lambda pair: pair[0]))


def _merge_repeats(calls: list[Call | None], indexes: Sequence[object], fields: CallFields) -> None:
    """Replace each repeat with None. A copy without arguments is a placeholder for the copy that has them."""
    latest: dict[tuple[str, object], int] = {}
    meanings: dict[int, str] = {}
    for place, call in enumerate(calls):
        assert call is not None
        labels: list[tuple[str, object]] = [("id", call.id)] if call.id else []
        labels += [("index", indexes[place])] if indexes else []
        kept = place
        for at in (latest[label] for label in labels if label in latest):
            earlier = calls[at]
            assert earlier is not None
            if earlier.name != call.name or (earlier.id and call.id and earlier.id != call.id):
                continue
            if at not in meanings:
                meanings[at] = _meaning(earlier.arguments)
            if meanings[at] == _EMPTY:
                echo = fields.with_arguments(earlier.echo, fields.body(call.echo).get(fields.arguments))
                earlier, meanings[at] = replace(earlier, arguments=call.arguments, echo=echo), _meaning(call.arguments)
            elif _meaning(call.arguments) not in (meanings[at], _EMPTY):
                continue
            # A signature may come with only the later copy.
            echo = {**earlier.echo, **{key: v for key, v in call.echo.items() if v and earlier.echo.get(key) is None}}
            calls[at], calls[place], kept = replace(earlier, id=earlier.id or call.id, echo=echo), None, at
            break
        latest |= dict.fromkeys(labels, kept)


def _first_of_each(items: list[Json]) -> list[Json | None]:
    """The items, with None for each that equals the last one with its id."""
    latest: dict[str, Json] = {}
    kept: list[Json | None] = []
    for item in items:
        label = item.get("call_id") or item.get("id") or item.get("toolUseId") or item.get("toolCallId")
        kept.append(None if label and latest.get(str(label)) == item else item)
        latest[str(label)] = item
    return kept
