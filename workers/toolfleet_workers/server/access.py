"""What a request's token gives it: the service layer's commands and queries, as that token's holder."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from toolfleet_contracts import Actor, CallView
from toolfleet_contracts.messages import Edit
from toolfleet_producers import AsyncClient
from toolfleet_producers.replies import value_or_raise
from toolfleet_workers.ledger import fleet_secrets, token_rates
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.sessions import Person
from toolfleet_workers.ledger.token_rates import Allowance
from toolfleet_workers.ledger.tokens import Token
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.server.problems import Refusal
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.commands import run_outside_worker
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.approval_signatures import ApprovalSignatures
from toolfleet_workers.tools.completion_tokens import CompletionTokens
from toolfleet_workers.tools.registry import Registry

T = TypeVar("T")


@dataclass(frozen=True)
class Backend:
    registry: Registry
    settings: Settings
    database: Database
    client: AsyncClient

    @cached_property
    def completion_tokens(self) -> CompletionTokens:
        return self.database.query(fleet_secrets.completion_tokens, self.registry.name)

    @cached_property
    def approval_signatures(self) -> ApprovalSignatures:
        return self.database.query(fleet_secrets.approval_signatures, self.registry.name)

    def run(self, command: Change[T]) -> T:
        return run_outside_worker(self.database, self.registry, self.settings, command)


def backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


class Access:
    def __init__(self, backend: Backend, token: Token, caller: Caller | None = None) -> None:
        self.backend = backend
        self.token = token
        self.caller = caller or Caller.of_token(token)
        self.queries = Queries(backend.database, backend.registry, self.caller)

    @classmethod
    def of_person(cls, backend: Backend, person: Person) -> "Access":
        """Someone from an identity provider has no token. The one here stands in for it in logs, and gives no right."""
        token = Token("oidc", person.id, "", [], [], 0, None, None)
        return cls(
            backend, token, Caller(person.id, frozenset(person.roles), frozenset(person.purposes), person.tenants)
        )

    def run(self, command: Change[T]) -> T:
        return self.backend.run(command)

    async def edit(self, ref: str, changes_json: str, reason: str, version: int) -> CallView:
        """Approves a call with these arguments changed. Only a worker has the code that checks the edited call."""
        turn, call = await run_in_threadpool(self.queries.call, ref)
        if why := self.queries.objection(turn, call):
            raise Forbidden(why)
        channel, person = self.backend.client.channel, self.caller.as_person_of(turn)
        edit = Edit(
            id=channel.new_id(), actor=person, ref=ref, arguments_json=changes_json, reason=reason, version=version
        )
        await run_in_threadpool(lambda: self.backend.approval_signatures.sign(edit, time.time()))
        reply = await channel.request(edit)
        return value_or_raise(reply, reply.calls)[0]

    def spend(self, requests: int) -> Allowance:
        """Counts as many of these requests as the token's rate allows. It blocks, if the token has a rate."""
        if not (requests and self.token.rate):
            return Allowance(requests, 0)
        with self.backend.database.transaction(durable=False) as tx:
            return token_rates.spend(tx, self.token.id, self.token.rate, requests)

    def count_request(self) -> None:
        """Raises `Refusal` if the token is over its rate."""
        granted, seconds = self.spend(1)
        if not granted:
            detail = f"This token is over its rate of {self.token.rate}. Try again in {seconds} s."
            raise Refusal(429, "RATE_LIMITED", detail, {"Retry-After": str(seconds)})

    def require_to_confirm(self, actor: Actor, ref: str) -> None:
        """A confirmed call runs with the roles of its turn, whichever roles the answer names. It may block."""
        self.caller.require_to_act_for(actor)
        if self.caller.actor_roles is not None:
            self.caller.require_to_claim(self.queries.call(ref)[0].roles)

    def client_for(self, actor: Actor) -> AsyncClient:
        """Returns the client through which turns are sent, if the token may act for this actor."""
        self.caller.require_to_act_for(actor)
        return self.backend.client


async def _granted(request: Request) -> Access:
    access: Access = request.state.access
    return access


#: A route's parameter that receives the `Access`. The route's class has already checked the token or the session.
Granted = Annotated[Access, Depends(_granted)]
