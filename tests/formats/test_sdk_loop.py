"""The real SDKs, a fleet, and a server that refuses a history whose results do not pair."""

import json

import anthropic
import openai
import pytest

from tests.formats.mock_provider import mock_provider
from tests.support.turns import USER, codes, where

CALLS = [
    ("a", "pay", '{"to":"bob","amount":1200}'),
    ("b", "photo", "{}"),
    ("c", "pay", '{"amount":"x"}'),
    ("", "pay", "{}"),
]
QUESTION = {"role": "user", "content": "Pay Bob."}


class Model:
    def __init__(self, format, server, sdk, tools):
        self.format, self.server = format, server
        self._options = {"model": "scripted", "tools": tools} | ({"max_tokens": 99} if format == "anthropic" else {})
        self._key = "input" if format == "openai-responses" else "messages"
        self._api = (
            sdk.messages if format == "anthropic" else sdk.responses if self._key == "input" else sdk.chat.completions
        )

    def ask(self, history, how="whole"):
        request = self._options | {self._key: history}
        if how == "whole":
            return self._api.create(**request)
        with self._api.stream(**request) if how == "helper" else self._api.create(**request, stream=True) as events:
            return list(events)


@pytest.fixture(params=["openai-chat", "openai-responses", "anthropic"])
def model(request, client):
    def script(body):
        return CALLS if len(body.get("messages") or body["input"]) == 1 else "Paid."

    with mock_provider(script) as server:
        if request.param == "anthropic":
            sdk = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        else:
            sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        with sdk:
            yield Model(request.param, server, sdk, client.tools(USER, format=request.param, strict=True))


@pytest.mark.parametrize("how", ["whole", "stream", "helper"])
def test_the_loop_closes(client, paid, model, how):
    response = model.ask([QUESTION], how)
    turn = client.run(response, **where())
    assert (codes(turn), paid) == ([None, None, "INVALID_ARGUMENTS", None], [("bob", 1200), ("nobody", 0)])
    history = [QUESTION, *turn.history(response)]
    final = model.ask(history)
    assert "INVALID_ARGUMENTS" in json.dumps(model.server.requests[-1])
    last = client.run(final, **where())
    assert last.results == [] and "Paid." in json.dumps(last.history(final))


def test_a_connection_that_ends_mid_call_runs_nothing_and_the_loop_goes_on(client, paid, model):
    model.server.cut_at = 9
    response = model.ask([QUESTION], "stream")
    turn = client.run(response, **where())
    assert (codes(turn), paid) == (["INCOMPLETE_CALL"], [])
    model.ask([QUESTION, *turn.history(response)])
    assert len(model.server.requests) == 2


@pytest.mark.parametrize("fault", ["missing", "repeated", "misplaced"])
def test_the_server_refuses_a_history_that_does_not_pair(client, model, fault):
    response = model.ask([QUESTION])
    history = [QUESTION, *client.run(response, **where()).history(response)]
    results = history[-1]["content"] if model.format == "anthropic" else history
    first = next(each for each in results if each.keys() & {"tool_call_id", "tool_use_id", "output"})
    if fault == "repeated":
        results.insert(results.index(first), first)
    elif fault == "missing":
        results.remove(first)
    else:
        results.remove(first)
        history.insert(1, {"role": "user", "content": [first]} if model.format == "anthropic" else first)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="were answered by"):
        model.ask(history)
