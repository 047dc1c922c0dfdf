"""Gemini generateContent, on the Gemini API and on Vertex AI. Keys may be in camel case or in snake case."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic.alias_generators import to_snake

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import (
    NO_FINISH,
    OPEN_CALL,
    STREAM_ERROR,
    CallFields,
    Json,
    Malformed,
    Proposal,
    as_value,
    call_of,
    chosen,
    only_one,
    unclean,
)
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.images import ImageLimits
from toolfleet_contracts.formats.property_names import with_aliases
from toolfleet_contracts.results import Result
from toolfleet_contracts.text import storable

#: Gemini finishes with STOP whether or not there are tool calls. Vertex may send the enum's number instead.
_CLEAN = frozenset({"stop", "1", "finishreason.stop"})
_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]{1,9})\]|\['((?:[^'\\]|\\.)*)'\]|\["((?:[^"\\]|\\.)*)"\]""")


def _get(owner: Json, name: str) -> Any:
    """A field by its camel-case name, or else by its snake-case name."""
    return owner[name] if name in owner else owner.get(to_snake(name))


class Gemini:
    name = "gemini"
    call_fields = CallFields("id", "name", "args", needs_id=False, optional_arguments=True)
    image_limits = ImageLimits()

    def recognises(self, response: Json) -> bool:
        return "candidates" in response or bool(_get(response, "promptFeedback") or _get(response, "usageMetadata"))

    def recognises_event(self, event: Json) -> bool:
        return self.recognises(event)

    def read(self, response: Json, choice: int | None) -> Proposal:
        return self.read_stream([response], choice)

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        candidates: defaultdict[int, _Candidate] = defaultdict(_Candidate)
        only_one(len({_get(event, "responseId") for event in events} - {None, ""}))
        for event in events:
            for place, each in enumerate(event.get("candidates") or ()):
                candidates[each.get("index") or place].add(each)
        proposals = {index: candidate.proposal() for index, candidate in candidates.items()}
        proposal = chosen(proposals, choice, self.name)
        if any(event.get("error") for event in events):
            proposal.cut_off = STREAM_ERROR
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        """`strict` is ignored: Gemini sets it for a whole request, by the function calling mode."""
        functions = [
            {"name": t.name, "description": t.description, "parametersJsonSchema": portable(with_aliases(t.parameters))}
            for t in tools
        ]
        return [{"functionDeclarations": functions}] if functions else []

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        parts = []
        for call, result in answered:
            text = result.text()
            # Gemini takes a "$ref" key in a response for the name of an attachment.
            shown = text if '"$ref"' in text or isinstance(result.for_model(), str) else json.loads(text)
            body: Json = {"name": storable(call.name), "response": {"error" if result.is_error else "output": shown}}
            if call.id:  # some deployments refuse an id that they did not send, and pair by order
                body["id"] = result.call_id
            if result.images:
                body["parts"] = [{"inlineData": {"mimeType": i.media_type, "data": i.base64}} for i in result.images]
            parts.append({"functionResponse": body})
        return [{"role": "user", "parts": parts}]

    def notice(self, text: str) -> Json:
        return {"role": "user", "parts": [{"text": text}]}


class _Candidate:
    """Collects the parts of one candidate answer from a stream's events."""

    def __init__(self) -> None:
        self._parts: list[Json] = []
        self._calls: list[Json] = []
        self._open: _PartialCall | None = None
        self._finished = False
        self._cut_off: str | None = None

    def add(self, candidate: Json) -> None:
        for part in (candidate.get("content") or {}).get("parts") or ():
            if (call := _get(part, "functionCall")) is None:
                self._parts.append(part)
            else:
                self._finished = False
                self._add_call(part, call)
        if reason := _get(candidate, "finishReason"):
            self._finished = True
            self._cut_off = self._cut_off or unclean([reason], _CLEAN)

    def proposal(self) -> Proposal:
        calls = [call_of(call.get("name"), as_value(call.get("args")), call.get("id"), call) for call in self._calls]
        cut_off = self._cut_off or (None if self._finished else NO_FINISH) or (OPEN_CALL if self._open else None)
        self._sign_first_copies()
        said = [{"role": "model", "parts": self._parts}] if self._parts else []
        return Proposal(Gemini.name, calls, cut_off, said=said)

    def _sign_first_copies(self) -> None:
        """Only the first copy of a repeated call stays in the history, and a later one may have the signature."""
        first: dict[str, Json] = {}
        for part in self._parts:
            if (call := part.get("functionCall")) and call.get("id"):
                earlier = first.setdefault(repr(call), part)
                if (signature := _get(part, "thoughtSignature")) and not _get(earlier, "thoughtSignature"):
                    earlier["thoughtSignature"] = signature

    def _add_call(self, part: Json, call: Json) -> None:
        pieces, continues = _get(call, "partialArgs") or (), _get(call, "willContinue")
        rest = {k: v for k, v in part.items() if v is not None and k not in ("functionCall", "function_call")}
        if call.get("name") and self._open:
            self._cut_off, self._open = self._cut_off or OPEN_CALL, None
        if self._open is None:
            if not call.get("name") and (pieces or continues):
                raise Malformed("arguments belong to no open call")
            if not any(call.values()):
                return  # an end mark for a call that had already ended
            whole = {name: call[name] for name in ("id", "name", "args") if call.get(name) is not None}
            self._calls.append(whole)
            self._parts.append({"functionCall": whole})
            self._open = _PartialCall(self._parts[-1])
        elif call.get("args"):
            raise Malformed("a call's arguments come both whole and in pieces")
        self._open.part.update(rest)
        for piece in pieces:
            self._open.add(piece)
        if not continues:
            if self._open.unfinished:
                self._cut_off = self._cut_off or OPEN_CALL
            self._open = None


class _PartialCall:
    """Vertex can stream arguments as values at JSON paths, and a string in several pieces."""

    def __init__(self, part: Json) -> None:
        self.part = part
        self.unfinished: set[str] = set()
        self._arguments: Json = {}

    def add(self, piece: Json) -> None:
        call, path = self.part["functionCall"], _get(piece, "jsonPath")
        if call.get("args") and call["args"] is not self._arguments:
            raise Malformed("a call's arguments come both whole and in pieces")
        call["args"] = self._arguments
        steps = _steps(path)
        owner: Any = self._arguments
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            if isinstance(step, int) != isinstance(owner, list) or (isinstance(step, int) and step > len(owner)):
                raise Malformed("a jsonPath does not fit the arguments before it")
            fresh = step == len(owner) if isinstance(step, int) else step not in owner
            if fresh:
                empty: Any = None if following is None else [] if isinstance(following, int) else {}
                if isinstance(step, int):
                    owner.append(empty)
                else:
                    owner[step] = empty
            if following is not None:
                owner = owner[step]
        value = _value(piece)
        if fresh:
            owner[step] = value
        elif isinstance(owner[step], str) and (not value or path in self.unfinished):
            owner[step] += value or ""
        else:
            raise Malformed("an argument is given twice")
        (self.unfinished.add if _get(piece, "willContinue") else self.unfinished.discard)(path)


def _steps(path: str) -> list[str | int]:
    matches = list(_STEP.finditer(path, 1))
    if not matches or "$" + "".join(match[0] for match in matches) != path:
        raise Malformed("a jsonPath cannot be read")
    steps: list[str | int] = []
    for name, index, single, double in (match.groups() for match in matches):
        if single is not None:
            double = re.sub(r"""\\.|\"""", lambda m: {"\\'": "'", '"': '\\"'}.get(m[0], m[0]), single)
        steps.append(name or (int(index) if index else json.loads(f'"{double}"')))
    return steps


def _value(piece: Json) -> Any:
    number = _get(piece, "numberValue")
    if isinstance(number, float) and number.is_integer() and abs(number) < 2**53:
        return int(number)  # as on the wire; the SDK makes every number a float
    values = (number, _get(piece, "stringValue"), _get(piece, "boolValue"))
    return next((value for value in values if value is not None), None)
