"""What producers and workers agree on: messages, states, codes, merge rules and provider formats."""

from toolfleet_contracts.actor import Actor
from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.codes import Code, NextStep
from toolfleet_contracts.errors import (
    ConfigurationError,
    FleetError,
    FleetUnavailable,
    InvalidRequest,
    NotAllowed,
    NotFound,
    ResultTimeout,
    TurnConflict,
    TurnForgotten,
    TurnTooLarge,
    UnrecognisedResponse,
)
from toolfleet_contracts.events import Event
from toolfleet_contracts.merge import Outcome, quorum
from toolfleet_contracts.results import Image, Result
from toolfleet_contracts.states import Effect, State
from toolfleet_contracts.turns import Turn, follow_up
from toolfleet_contracts.views import CallView, Item, Progress

__all__ = [
    "Actor",
    "Call",
    "CallView",
    "Code",
    "ConfigurationError",
    "Effect",
    "Event",
    "FleetError",
    "FleetUnavailable",
    "Image",
    "InvalidRequest",
    "Item",
    "NextStep",
    "NotAllowed",
    "NotFound",
    "Outcome",
    "Progress",
    "Result",
    "ResultTimeout",
    "State",
    "ToolSpec",
    "Turn",
    "TurnConflict",
    "TurnForgotten",
    "TurnTooLarge",
    "UnrecognisedResponse",
    "follow_up",
    "quorum",
]
