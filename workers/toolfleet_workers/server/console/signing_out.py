"""Ending a session."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from toolfleet_workers.server.access import Granted
from toolfleet_workers.server.console import sessions

router = APIRouter(route_class=sessions.SessionRoute)


@router.post("/logout")
def sign_out(request: Request, access: Granted) -> Response:
    response = RedirectResponse("/login", 303)
    sessions.end(request, response)
    return response
