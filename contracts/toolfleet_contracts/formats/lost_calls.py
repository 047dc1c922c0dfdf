"""Signs that a call was lost or cut, in a response whose finish reason says that all is well."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jiter

from toolfleet_contracts.calls import Call
from toolfleet_contracts.formats.base import Json, Proposal, for_history

MID_JSON = "its last call stops mid-JSON"
IN_TEXT = "a call was left as markup in the text"

#: How a call starts in the chat templates of open models. Each alternative matches once for a call.
_MARKUP = re.compile(
    r"""
      <(?:\w{1,20}:)?(?:tool_?calls?|function_?calls?|tool_use)>
        (?: \s*+(?: [{\[] | <(?:tool_)?name> | \w[\w.-]*+(?:\s*+(?:<arg_key>|\{)|\() )
          | \n?\w[\w.-]*+\s*+</tool_call> )
    # A tag that ends the text opens a call, unless it is the last word of a sentence.
    | (?<![\w,][ ])(?:<(?:\w{1,20}:)?(?:tool_?calls?|function_?calls?|tool_use)>|\[TOOL_(?:CALLS|REQUEST)\])\Z
    | (?:<tools>\s*+|\bfunctools\[)\{\s*+"name"\s*+:\s*+"[\w.-]++"\s*+,\s*+"arguments"
    | <function=[\w.-]++[>{(]
    | <(?:\w{1,20}:|[|\uff5c]DSML[|\uff5c])?invoke\s++name=
    | \[TOOL_(?:CALLS|REQUEST)\]\s*+(?:[{\[]|[\w.-]++[{\[])
    | <[|\uff5c](?:tool[_\u2581]call(?:[_\u2581](?:begin|start))?|python_tag|START_ACTION)[|\uff5c]?>
    | <start_function_call>
    | \bto=functions\.[\w-]++(?=\s*+(?:<\||json|\{))
    """,
    re.VERBOSE | re.IGNORECASE,
)
#: Code that is shown to the reader. Markup there is only mentioned.
_QUOTED = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*+`", re.DOTALL)
_ONE_FENCE = re.compile(r"```(\w*+)\s(.*)```", re.DOTALL)
#: Gemini's own form of a call, which no answer shows as an example.
_TOOL_CODE = re.compile(r"```tool_code\s++(?:print\()?default_api\.")
_JSON_CALL_START = re.compile(r'\[?\s*+\{\s*+"name"\s*+:\s*+"[\w.-]++"\s*+,\s*+"(?:arguments|parameters)"\s*+:\s*+\{')
_BETWEEN_CALLS = re.compile(r"(?:[\s,;]|</tool_call>)*+")
_first_value = json.JSONDecoder().raw_decode
_CONTROL = re.compile(r"[\x00-\x1f]")
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\.")
_WORD = re.compile(r"[A-Za-z0-9]+")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


def lost_call(proposal: Proposal) -> str | None:
    """Why the response counts as cut off, if its content shows that."""
    if proposal.calls and stops_mid_json(proposal.calls[-1].arguments):
        return MID_JSON
    thoughts, _, text = "".join(_texts(proposal.said, thoughts=False)).rpartition("</think>")
    if not (text.strip() or proposal.calls or proposal.handed_back):  # the model may have called while it reasoned
        text = thoughts + "".join(_texts(proposal.said, thoughts=True))
    if not (written := _count_calls(text := text.strip())):
        return None
    return IN_TEXT if written > _count_echoed(proposal.calls, text) + len(proposal.handed_back) else None


def stops_mid_json(arguments: object) -> bool:
    """Whether these arguments are the beginning of some JSON, and not all of it."""
    if not isinstance(arguments, str) or not arguments.strip():
        return False
    try:
        # A raw line break in a string is a fault of its own, which must not hide the cut.
        value = jiter.from_json(_CONTROL.sub(" ", arguments).encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF")
    return isinstance(value, str) and value.startswith("{") and stops_mid_json(value)


def _texts(parts: Sequence[Json], thoughts: bool, thinking: bool = False) -> Iterator[str]:
    """The text of messages in any format: either what the model said, or what it thought."""
    for part in parts:
        if not isinstance(part, dict) or part.get("role") == "tool" or str(part.get("type")).endswith("result"):
            continue
        inside = thinking or bool(part.get("thought")) or part.get("type") in _THOUGHTS
        for name in ("content", "parts", "text", *_THOUGHTS):
            is_thought = inside or name in _THOUGHTS
            if isinstance(value := part.get(name), list):
                yield from _texts(value, thoughts, is_thought)
            elif isinstance(value, str) and is_thought == thoughts:
                yield value


def _count_calls(text: str) -> int:
    if (fence := _ONE_FENCE.fullmatch(text)) and "```" not in fence[2]:
        if fence[1] in ("tool_code", "tool_call"):
            return 1
        text = fence[2].strip()
    if text.startswith(("{", "[")):
        if (values := _json_values(text)) is not None:  # in a JSON answer, markup is data
            return sum(map(_is_call, values))
        if _JSON_CALL_START.match(text) and stops_mid_json(text):
            return 1
    return len(_MARKUP.findall(_QUOTED.sub("code", text))) + len(_TOOL_CODE.findall(text))


def _json_values(text: str) -> list[Any] | None:
    """The values of a text that is nothing but JSON, with the items of a list in its place."""
    values, at = [], 0
    while (between := _BETWEEN_CALLS.match(text, at)) and between.end() < len(text):
        try:
            value, at = _first_value(text, between.end())
        except (ValueError, RecursionError):
            return None
        if isinstance(value, dict) and value.keys() == {"tool_calls"}:
            value = value["tool_calls"]
        values += value if isinstance(value, list) else [value]
    return values


def _is_call(value: Any) -> bool:
    """Whether a JSON value is a tool's name with arguments, and nothing else."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return False
    rest = value.keys() - {"name", "type", "id"}
    if rest not in ({"arguments"}, {"parameters"}) and (rest, value.get("type")) != ({"input"}, "tool_use"):
        return False
    arguments = value[rest.pop()]
    is_object = isinstance(arguments, dict) or (isinstance(arguments, str) and arguments.lstrip().startswith("{"))
    return is_object and " " not in value["name"]


def _count_echoed(calls: Sequence[Call], text: str) -> int:
    """How many of the calls the text also shows. Some servers parse the markup and leave it there too."""
    words = {*_WORD.findall(text), *_WORD.findall(_ESCAPE.sub(" ", text))}
    count = 0
    for call in calls:
        values = for_history(call.arguments) if isinstance(call.arguments, str) else call.arguments
        shown = [v for v in values.values() if type(v) in (str, int)] if isinstance(values, dict) else []
        count += words.issuperset(_WORD.findall(" ".join(map(str, [call.name, *shown]))))
    return count
