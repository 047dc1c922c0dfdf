"""How requests and their replies travel between a client and `toolfleet serve`.

A client posts a `Batch`, and the response is a stream of server-sent events whose data are `Frame`s. The stream may end
or break at any point. The client then posts again what has not been answered, to any replica.
"""

from typing import Literal

from pydantic import BaseModel, Field

from toolfleet_contracts.messages import Asked, Reply
from toolfleet_contracts.text import Slug

PATH = "/v1/messages"
MEDIA_TYPE = "text/event-stream"
MAX_BATCH = 128
#: The longest silence within a response, in seconds.
HEARTBEAT_SECONDS = 5.0

#: How long to wait: until each call has a result; until none is pending or awaits approval; until none is unknown too.
Until = Literal["ready", "decided", "known"]


class TakeDeliveries(Asked):
    """Wait for results on a reply queue. Only a server takes this request: on a broker, they are pushed."""

    kind: Literal["deliveries"] = "deliveries"
    reply_queue: Slug


class Message(BaseModel):
    id: Slug
    #: The request as JSON text, so that a malformed one fails alone.
    request: str
    #: Replies follow each other until this holds. Without it, the first reply is the last.
    until: Until | None = None


class Batch(BaseModel):
    fleet: Slug
    messages: list[Message] = Field(min_length=1, max_length=MAX_BATCH)


class Frame(BaseModel):
    """What has become of the request `id`."""

    id: str
    reply: Reply | None = None
    #: Whether this response will say no more about it.
    last: bool = True
    #: It was over the token's rate, and may be posted again after this many seconds.
    retry_after: float | None = None
