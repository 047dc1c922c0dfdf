"""The service: its fleet, its login, and the two routes that an assistant needs."""

import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import select

from examples.fastapi_service.billing import billing
from examples.fastapi_service.database import Customer, Db, create_sample_data
from toolfleet_contracts import Actor, FleetError, FleetUnavailable, TurnConflict
from toolfleet_producers import AsyncClient
from toolfleet_workers import Fleet, Proceed, WrappedCall

log = logging.getLogger("uvicorn.error")

fleet = Fleet("billing")
fleet.include(billing, prefix="billing_")


@fleet.middleware
async def timed(call: WrappedCall, proceed: Proceed) -> Any:
    began = time.monotonic()
    try:
        return await proceed()
    finally:
        log.info("%s for %s took %.0f ms", call.tool, call.ctx.actor.id, 1000 * (time.monotonic() - began))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, AsyncClient]]:
    create_sample_data()
    async with AsyncClient(fleet.name) if "TOOLFLEET_BROKER_URL" in os.environ else fleet.embedded() as client:
        yield {"tools": client}


app = FastAPI(lifespan=lifespan)


def logged_in(db: Db, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Actor:
    """It stands for your own login."""
    if not (customer := db.scalar(select(Customer).filter_by(token=bearer.credentials))):
        raise HTTPException(401)
    return Actor(tenant="shop", id=customer.id, roles={"verified"} if customer.verified else set())


LoggedIn = Annotated[Actor, Depends(logged_in)]


@app.get("/tools")
async def list_tools(request: Request, actor: LoggedIn) -> list[Any]:
    """The tools to declare to the model."""
    return await request.state.tools.tools(actor, format="anthropic")


@app.put("/conversations/{conversation}/turns/{turn}")
async def run_turn(
    request: Request,
    actor: LoggedIn,
    conversation: str,
    turn: str,
    response: dict[str, Any],
    accept_language: Annotated[str, Header()] = "en",
) -> list[Any]:
    """Runs the calls in a model's response, and returns the model's next input. It is safe to repeat."""
    done = await request.state.tools.run(
        response,
        actor=actor,
        conversation=f"{actor.id}/{conversation}",  # a tenant's customers share one space of names
        turn=turn,
        metadata={"language": accept_language[:2]},
    )
    return done.messages()


@app.exception_handler(FleetError)
def explain(request: Request, error: FleetError) -> JSONResponse:
    """A call that fails is a result. These are about the request."""
    if isinstance(error, FleetUnavailable):  # its text names servers
        return JSONResponse({"detail": "Send this again shortly."}, 503)
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, TurnConflict) else 400)
