"""Who a turn runs for."""

from pydantic import BaseModel, ConfigDict

from toolfleet_contracts.text import Label


class Actor(BaseModel):
    """The user behind a turn. Build it from the login, never from anything the model said."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tenant: Label
    id: Label
    roles: frozenset[Label] = frozenset()
