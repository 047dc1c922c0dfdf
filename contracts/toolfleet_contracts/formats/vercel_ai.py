"""The Vercel AI SDK, version 5 and later: the results of `generateText` and `streamText` as JSON, and its messages."""

from collections.abc import Sequence
from typing import Any

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats import images
from toolfleet_contracts.formats.base import (
    NATIVE_CUTS,
    NO_CALL,
    OPEN_CALL,
    STREAM_ERROR,
    CallFields,
    Json,
    Malformed,
    Proposal,
    call_of,
    for_history,
    only_one,
    unclean,
)
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.lost_calls import MID_JSON, stops_mid_json
from toolfleet_contracts.formats.property_names import with_aliases
from toolfleet_contracts.formats.strict import for_openai
from toolfleet_contracts.results import Result

_CLEAN = frozenset({"tool-calls", "stop"})
_EVENTS = frozenset({"start", "start-step", "finish-step", "finish", "text-delta", "tool-input-start", "tool-call"})
_RESULTS = ("tool-result", "tool-error")


class VercelAI:
    name = "vercel-ai"
    call_fields = CallFields("toolCallId", "toolName", "input")
    image_limits = images.BEDROCK  # any provider may be behind the SDK, so the lowest limits apply

    def recognises(self, response: Json) -> bool:
        steps = response.get("steps")
        last = steps[-1] if isinstance(steps, list) and steps else response
        return (
            isinstance(last, dict) and "finishReason" in last and response.get("type") not in ("finish", "finish-step")
        )

    def recognises_event(self, event: Json) -> bool:
        return str(event.get("type")) in _EVENTS

    def read(self, response: Json, choice: int | None) -> Proposal:
        if steps := response.get("steps"):
            return self._proposal([_steps(step)[-1] for step in steps], steps[-1])
        return self._proposal(_steps(response), response)

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        only_one(sum(event.get("type") == "start" for event in events))
        steps, cut_off = [_Step()], None
        finish: Json = {}
        for event in events:
            kind = event.get("type")
            if kind in ("finish-step", "finish"):
                finish = finish or event
            elif kind in ("error", "abort"):
                cut_off = STREAM_ERROR if kind == "error" else "it was aborted"
            elif kind == "start-step":
                only_one(1 + bool(steps[-1].parts and not finish))
                steps.append(_Step())
                finish = {}
            else:
                steps[-1].add(event)
                finish = {} if kind in ("tool-call", "tool-input-start") else finish
        proposal = self._proposal([step.content() for step in steps], finish)
        proposal.cut_off = cut_off or proposal.cut_off or (OPEN_CALL if steps[-1].open_calls else None)
        return proposal

    def _proposal(self, steps: list[list[Json]], finish: Json) -> Proposal:
        """Only the last step can have calls to run: the SDK goes on to another step once all have results."""
        reason = finish.get("finishReason")
        reason, raw = (reason["unified"], reason.get("raw")) if isinstance(reason, dict) else (reason, None)
        raw = str(raw or finish.get("rawFinishReason")).lower()
        proposal = Proposal(self.name, [], raw if raw in NATIVE_CUTS else unclean([reason], _CLEAN))
        for parts in steps[:-1]:
            _add_step(Proposal(None, [], said=proposal.said), parts)
        _add_step(proposal, steps[-1])
        if reason == "tool-calls" and not any(part["type"] == "tool-call" for part in steps[-1]):
            proposal.cut_off = proposal.cut_off or NO_CALL
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        declared = []
        for tool in tools:
            schema = with_aliases(tool.parameters)
            reduced = for_openai(schema) if strict else None
            declared.append(
                {"type": "function", "name": tool.name, "description": tool.description}
                | {"inputSchema": reduced or portable(schema), "strict": reduced is not None}
            )
        return declared

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        parts = [
            {"type": "tool-result", "toolCallId": result.call_id, "toolName": call.name, "output": _output(result)}
            for call, result in answered
        ]
        return [{"role": "tool", "content": parts}]

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _output(result: Result) -> Json:
    if result.is_error or not result.images:
        return {"type": "error-text" if result.is_error else "text", "value": result.text()}
    pictures = [{"type": "image-data", "data": i.base64, "mediaType": i.media_type} for i in result.images]
    return {"type": "content", "value": [{"type": "text", "text": result.text()}, *pictures]}


def _steps(result: Json) -> list[list[Json]]:
    """The parts of each step in a result. `content` is preferred, since it alone keeps arguments that did not parse."""
    if result.get("content") is not None:
        return [_parts(result["content"])]
    if (messages := result.get("messages") or (result.get("response") or {}).get("messages")) is None:
        if "toolCalls" not in result and "text" not in result:
            raise Malformed("it has neither `content` nor `messages`")
        calls = [{"type": "tool-call"} | call for call in result.get("toolCalls") or ()]
        answers = [{"type": "tool-result"} | each for each in result.get("toolResults") or ()]
        return [[*_parts(result.get("text") or ""), *calls, *answers]]
    steps: list[list[Json]] = [[]]
    for message in messages:
        if message["role"] == "assistant":
            parts = _parts(message["content"])  # a result among these is the provider's own
            steps.append([part | {"providerExecuted": True} if part["type"] in _RESULTS else part for part in parts])
        elif message["role"] == "tool":
            steps[-1] += message["content"]
        else:
            raise Malformed("`messages` must be the response's own, without the conversation before it")
    return steps


def _parts(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _add_step(proposal: Proposal, parts: list[Json]) -> None:
    """Add a step's messages, and those of its calls that the SDK or the provider has not answered."""
    calls = [part for part in parts if part["type"] == "tool-call"]
    if any("args" in call and "input" not in call for call in calls):
        raise Malformed("its calls have `args`, as before version 5 of the SDK")
    # The fleet refuses arguments that did not parse itself, so the SDK's error for those is left out.
    unparsed = {call.get("toolCallId") for call in calls if call.get("invalid") and _is_unparsed(call.get("input"))}
    results = [p for p in parts if p["type"] in _RESULTS and not p.get("preliminary")]
    answers = {p["toolCallId"]: _result_part(p) for p in results if p["toolCallId"] not in unparsed}
    asking = {p.get("toolCall", p)["toolCallId"] for p in parts if p["type"] == "tool-approval-request"}
    said: list[Json] = []
    answered: list[Json] = []
    for part in parts:
        call_id = part.get("toolCallId")
        if part["type"] in _RESULTS:
            if call_id in answers and not part.get("preliminary"):
                (said if part.get("providerExecuted") else answered).append(answers[call_id])
        elif item := _message_part(part):
            said.append(item)
            if part["type"] != "tool-call" or part.get("providerExecuted") or call_id in answers:
                continue
            if call_id in asking or (part.get("invalid") and call_id not in unparsed):
                proposal.handed_back.append(item)  # the SDK has not let it through
            else:
                proposal.calls.append(call_of(part.get("toolName"), part.get("input"), call_id, item))
    if calls and _was_cut(calls[-1], answers.get(calls[-1].get("toolCallId"))):
        proposal.cut_off = proposal.cut_off or MID_JSON
    messages = (("assistant", said), ("tool", answered))
    proposal.said += [{"role": role, "content": content} for role, content in messages if content]


def _is_unparsed(arguments: object) -> bool:
    return isinstance(arguments, str) and not for_history(arguments) and arguments.strip() not in ("", "{}", "null")


def _was_cut(call: Json, answer: Json | None) -> bool:
    """In its messages the SDK writes `{}` for arguments that did not parse, and only its error tells of them."""
    error = answer["output"]["value"] if answer and answer["output"]["type"] == "error-text" else ""
    return stops_mid_json(call.get("input")) or (not call.get("input") and "JSON parsing failed" in error)


def _message_part(part: Json) -> Json | None:
    """A part of a result as a part of a message, or None if it has no place there."""
    match part["type"]:
        case "text" if part.get("text"):
            made = {"text": part["text"]}
        case "reasoning":
            made = {"text": part.get("text") or ""}
        case "tool-call":
            made = {name: part[name] for name in ("toolCallId", "toolName", "providerExecuted") if part.get(name)}
            given = part.get("input")
            made["input"] = for_history(given) if isinstance(given, str) else given or {}
        case "file":
            file = part.get("file", part)
            made = {
                "data": file.get("data") or file.get("base64") or file["base64Data"],
                "mediaType": file["mediaType"],
            }
        case "tool-approval-request":
            made = {name: part[name] for name in ("approvalId", "signature", "inputSchemaInput") if name in part}
            made["toolCallId"] = part.get("toolCall", part)["toolCallId"]
        case _:
            return None
    return {"type": part["type"], **made, **_options(part)}


def _result_part(part: Json) -> Json:
    output = part.get("output")
    if part["type"] == "tool-error":
        error = part.get("error")  # an Error is `{}` in JSON
        output = {"type": "error-text", "value": error if isinstance(error, str) else "The tool failed."}
        output = {"type": "error-json", "value": error} if error and part.get("providerExecuted") else output
    elif "input" in part or not (isinstance(output, dict) and "type" in output):  # a step's, not a message's
        output = {"type": "text" if isinstance(output, str) else "json", "value": output}
    names = {name: part[name] for name in ("toolCallId", "toolName")}
    return {"type": "tool-result", **names, "output": output, **_options(part)}


def _options(part: Json) -> Json:
    """What the provider needs back with a part, such as a signature."""
    options = part.get("providerOptions") or part.get("providerMetadata")
    return {"providerOptions": options} if options else {}


class _Step:
    """Collects the events of one step of `fullStream` into the parts that its `content` would have."""

    def __init__(self) -> None:
        self.parts: list[Json] = []
        #: The calls that have begun and have no `tool-call` event yet, by id.
        self.open_calls: dict[object, Json] = {}
        self._open_texts: dict[tuple[str, object], Json] = {}

    def add(self, event: Json) -> None:
        kind, _, phase = str(event.get("type")).rpartition("-")
        if kind in ("text", "reasoning"):
            key = (kind, event.get("id"))
            if phase == "start" or key not in self._open_texts:
                self._open_texts[key] = {"type": kind, "pieces": []}
                self.parts.append(self._open_texts[key])
            self._open_texts[key]["pieces"].append(event.get("text") or event.get("delta") or "")
            self._open_texts[key] |= _options(event)
        elif kind in ("tool-input", "tool-output") and "toolCallId" in event and phase != "denied":
            raise Malformed("these are chunks for a user interface; send the parts of `fullStream`")
        elif kind == "tool-input" and phase == "start":
            self.open_calls[event["id"]] = event | {"type": "tool-call", "toolCallId": event["id"], "pieces": []}
        elif kind == "tool-input" and event["id"] in self.open_calls:
            self.open_calls[event["id"]]["pieces"].append(event.get("delta") or "")
        elif event.get("type") in ("tool-call", "tool-approval-request", "file", *_RESULTS):
            self.open_calls.pop(event.get("toolCallId"), None)
            self.parts.append(event)

    def content(self) -> list[Json]:
        texts = [part | {"text": "".join(part["pieces"])} if "pieces" in part else part for part in self.parts]
        return texts + [call | {"input": "".join(call["pieces"])} for call in self.open_calls.values()]
