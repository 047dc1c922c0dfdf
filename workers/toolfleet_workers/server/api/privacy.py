"""Erasing and exporting a person's data, for a token with the purpose `privacy`."""

import json
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import Field, StrictBool

from toolfleet_contracts import InvalidRequest
from toolfleet_contracts.text import Label
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.api.gate import PRIVACY, TokenRoute
from toolfleet_workers.server.api.shapes import Strict, Words
from toolfleet_workers.service.personal_data import Erasure, PersonalData

router = APIRouter(prefix=PRIVACY, route_class=TokenRoute, tags=["privacy"])


class Whose(Strict):
    tenant: Label
    actor: Label | None = None
    conversation: Label | None = None


class Erasing(Whose):
    whole_tenant: StrictBool = Field(default=False, description="Needed if neither of the others is given.")
    dry_run: StrictBool = Field(default=False, description="Only count the turns.")
    reason: Words = Field(default="", description="Kept in the audit trail, which does not say who was erased.")


class JsonLines(StreamingResponse):
    media_type = "application/x-ndjson"


@router.post("/erase")
def erase(access: Granted, body: Erasing) -> Erasure:
    """Erase a person, a conversation or a tenant. The answer says what must stay until it has settled."""
    if body.whole_tenant == bool(body.actor or body.conversation):
        raise InvalidRequest("Give an actor or a conversation, or else whole_tenant: true.")
    return _data(access).erase(Subject(body.tenant, body.actor, body.conversation), body.reason, body.dry_run)


@router.get("/export", response_class=JsonLines)
def export(access: Granted, whose: Annotated[Whose, Query()]) -> JsonLines:
    """Their calls as JSON lines, oldest first, each with its whole output and its audit trail."""
    calls = _data(access).export(Subject(whose.tenant, whose.actor, whose.conversation))
    return JsonLines(json.dumps(call, default=str) + "\n" for call in calls)


def _data(access: Access) -> PersonalData:
    return PersonalData(access.backend.database, access.backend.registry, access.backend.settings, access.caller)
