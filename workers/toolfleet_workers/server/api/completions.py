"""Ending a deferred call. The completion token in the path is the only authority that this takes."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Self

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, model_validator

from toolfleet_contracts import NextStep, State
from toolfleet_contracts.codes import Problem
from toolfleet_workers.server import bodies, exact_json
from toolfleet_workers.server.access import backend_of
from toolfleet_workers.server.api.gate import PREFIX, parse
from toolfleet_workers.server.api.shapes import REFUSALS, Strict, Words
from toolfleet_workers.service import commands


class Failure(Strict):
    code: str = Field(min_length=1, max_length=64)
    message: Words
    next_step: NextStep = NextStep.DO_NOT_RETRY


class Completion(Strict):
    output: Any = Field(
        default=None, description="If the work succeeded: JSON for the model to see, which may be null."
    )
    error: Failure | None = Field(default=None, description="If the work failed and changed nothing.")

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        if (self.error is not None) == ("output" in self.model_fields_set) and (
            self.output is not None or not self.error
        ):
            raise ValueError("give either `output` or `error`")
        return self


class Completed(BaseModel):
    """It holds nothing of the call itself, since whoever has the token may be outside the application."""

    ref: str
    state: State
    contradicted: bool


class CompletionRoute(APIRoute):
    """It checks the token before it reads the body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            backend = backend_of(request)
            await run_in_threadpool(lambda: backend.completion_tokens.ref_of(request.path_params["token"]))
            most = backend.settings.max_output_bytes
            received = await bodies.receive(request, "application/json", most, "max_output_bytes")
            if received.content:
                received.parsed = await run_in_threadpool(parse, received.content)
            return await handle(received)

        return guarded


router = APIRouter(prefix=PREFIX, route_class=CompletionRoute, tags=["calls"], responses=REFUSALS)


@router.post("/completions/{token}", operation_id="complete_call")
def complete_call(
    request: Request, token: Annotated[str, Path(description="The call's `ctx.completion_token`.")], body: Completion
) -> Completed:
    """End a deferred call. Sending it twice is safe."""
    backend, error = backend_of(request), body.error
    failure = Problem(error.code, error.message, error.next_step) if error else None
    view = backend.run(commands.complete(backend.completion_tokens, token, exact_json.dumps(body.output), failure))
    return Completed(ref=view.ref, state=view.state, contradicted=bool(view.result and view.result.contradicted))
