"""A conversation: its turns in order, with what the model was told of each call and what changed later."""

from fastapi import APIRouter, Request, Response

from toolfleet_workers.lifecycle import told
from toolfleet_workers.server.console import forms, sessions
from toolfleet_workers.server.console.cards import cards
from toolfleet_workers.server.console.forms import Reader
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import conversations
from toolfleet_workers.service.conversations import TurnPage

router = APIRouter(route_class=sessions.SessionRoute)

#: The rest of a turn's calls are on its own page.
CALLS_OF_A_TURN = 20


@router.get("/conversations")
def conversation_page(request: Request, access: Reader, after: str = "") -> Response:
    backend, caller, fields = access.backend, access.caller, forms.Fields(request.query_params)
    tenant, conversation = fields.text("tenant", exact=True), fields.text("conversation", exact=True)
    tenant = tenant or (caller.tenants[0] if caller.tenants and len(caller.tenants) == 1 else "")
    errors = fields.errors
    if conversation and not tenant:
        errors.setdefault("tenant", "Give the tenant too: two tenants may each have a conversation with this id.")
    found = TurnPage([], None)
    if conversation and not errors:
        found = conversations.page(backend.database, backend.registry.name, caller, tenant, conversation, after)
    turns = []
    for turn in found.turns:
        calls = turn.calls[:CALLS_OF_A_TURN]
        shown = cards(access, [(turn, call) for call in calls])
        turns.append((turn, list(zip(shown, told.histories(turn, calls), strict=True))))
    return page(
        request,
        "conversation",
        422 if errors else 200,
        turns=turns,
        next=found.next,
        after=after,
        named={"tenant": tenant, "conversation": ""} | fields.given,
        errors=errors,
    )
