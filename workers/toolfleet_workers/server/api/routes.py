"""The API's routes together, and their OpenAPI document."""

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPBearer

from toolfleet_workers.server.api import calls, turns
from toolfleet_workers.server.api.gate import PREFIX, PROBLEM_TYPE, Json, TokenRoute
from toolfleet_workers.server.api.shapes import Problem

_PROBLEM = {"content": {PROBLEM_TYPE: {"schema": Problem.model_json_schema()}}}

router = APIRouter(
    prefix=PREFIX,
    route_class=TokenRoute,
    # This only documents the scheme. `TokenRoute` enforces it.
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"description": "Refused.", **_PROBLEM}, 503: {"description": "Send it again.", **_PROBLEM}},
    generate_unique_id_function=lambda route: route.name,
)
router.include_router(turns.router)
router.include_router(calls.router)


@router.get("/openapi.json", include_in_schema=False)
def openapi(request: Request) -> Response:
    return Json(request.app.openapi())
