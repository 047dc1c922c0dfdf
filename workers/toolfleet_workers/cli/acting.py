"""Helpers for commands that send turns: they build the actor from the options, and open a client."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from toolfleet_contracts import Actor, ConfigurationError
from toolfleet_producers import AsyncClient
from toolfleet_producers.broker import Broker
from toolfleet_workers.fleet import Fleet

Roles = Annotated[list[str] | None, typer.Option("--role", help="A role of that actor; repeat it for more.")]


def actor_of(tenant: str | None, actor: str | None, roles: list[str] | None) -> Actor:
    try:
        return Actor.model_validate({"tenant": tenant, "id": actor, "roles": roles or ()})
    except ValidationError:
        raise ConfigurationError(
            "An actor needs --tenant and --actor. These and each --role are 1 to 256 printable characters."
        ) from None


@contextlib.asynccontextmanager
async def client_of(fleet: Fleet, ledger: Path | None) -> AsyncIterator[tuple[AsyncClient, str | None]]:
    """Yield a client, and the ledger's location if the worker is embedded.

    The client uses the broker if one is configured. Otherwise a worker is started in this process.
    """
    settings = fleet.settings()
    if not settings.broker_url:
        embedded = fleet.embedded(ledger)
        async with embedded as client:
            yield client, embedded.worker.database.location
    elif ledger:
        raise ConfigurationError("--ledger is for runs without a broker; unset TOOLFLEET_BROKER_URL to use it.")
    else:
        async with AsyncClient.on(Broker.shared(fleet.name, settings.broker_url, settings.keyring), settings) as client:
            yield client, None
