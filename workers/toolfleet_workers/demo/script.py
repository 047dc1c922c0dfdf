"""What the model says in the demo. It is scripted: no model is called."""

import json
from dataclasses import dataclass
from typing import Any

from toolfleet_contracts import Actor

CUSTOMER = Actor(tenant="acme", id="u-17", roles=frozenset({"verified"}))
APPROVER = Actor(tenant="acme", id="finance-1", roles=frozenset({"finance"}))


@dataclass(frozen=True)
class Scene:
    title: str
    turn: str
    #: Each call's tool and its arguments, as a value or as the raw text.
    calls: list[tuple[str, Any]]
    finish_reason: str = "tool_calls"
    #: How many requests the help desk first answers with a 429.
    rate_limited: int = 0

    def texts(self) -> list[tuple[str, str]]:
        return [(name, given if isinstance(given, str) else json.dumps(given)) for name, given in self.calls]

    def response(self) -> dict[str, Any]:
        """Return the scene's calls as a response from OpenAI's Chat Completions API."""
        calls = [
            {"id": f"call_{self.turn}_{n}", "type": "function", "function": {"name": name, "arguments": text}}
            for n, (name, text) in enumerate(self.texts(), 1)
        ]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        return {"object": "chat.completion", "choices": [{"message": message, "finish_reason": self.finish_reason}]}


def refund(order_id: str, amount: float) -> tuple[str, dict[str, Any]]:
    return "request_refund", {"order_id": order_id, "amount": amount, "reason": "damaged", "evidence_ids": ["img-1"]}


LARGE_REFUND = Scene("A large refund waits for a person", "m9", [refund("A-101", 420)])

SCENES = [
    Scene("A good read", "m1", [("get_order", {"order_id": "A-100"})]),
    Scene("A tool that does not exist", "m2", [("delete_account", {})]),
    Scene("Someone else's order", "m3", [("get_order", {"order_id": "B-200"})]),
    Scene("Missing arguments", "m4", [("request_refund", {"order_id": "A-100", "amount": 39.9})]),
    Scene("Truncated JSON", "m5", [("request_refund", '{"order_id": "A-100", "amount": 3')], finish_reason="length"),
    Scene("A refund", "m6", [refund("A-100", 39.9)]),
    Scene("The orchestrator restarts and replays that turn", "m6", [refund("A-100", 39.9)]),
    Scene("The model asks for the same refund in a later turn", "m8", [refund("A-100", 39.9)]),
    LARGE_REFUND,
    Scene("The provider pays, then times out; read-back settles it", "m10", [refund("A-102", 24)]),
    Scene(
        "A partial failure: one call breaks a business rule, and its sibling goes on",
        "m11",
        [refund("A-103", 18), ("get_order", {"order_id": "A-103"})],
    ),
    Scene(
        "The help desk answers 429; the limit pauses and the call is retried",
        "m12",
        [("create_ticket", {"subject": "Where are the mugs?"})],
        rate_limited=1,
    ),
    Scene(
        "A write to the shop's own database breaks off half-way; it is rolled back and made exactly once",
        "m13",
        [("grant_points", {"amount": 100})],
    ),
    Scene("A booking finishes later, when the carrier calls back", "m14", [("book_return", {"order_id": "A-100"})]),
]
