"""The API's routes together, and their OpenAPI document."""

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPBearer

from toolfleet_workers.server.api import calls, events, messages, operating, privacy, turns
from toolfleet_workers.server.api.gate import PREFIX, Json, TokenRoute
from toolfleet_workers.server.api.shapes import REFUSALS

router = APIRouter(
    prefix=PREFIX,
    route_class=TokenRoute,
    # This only documents the scheme. `TokenRoute` enforces it.
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses=REFUSALS,
    generate_unique_id_function=lambda route: route.name,
)
router.include_router(turns.router)
router.include_router(events.router)
router.include_router(calls.router)
router.include_router(messages.router)
router.include_router(operating.router)
router.include_router(privacy.router)


@router.get("/openapi.json", include_in_schema=False)
def openapi(request: Request) -> Response:
    return Json(request.app.openapi())
