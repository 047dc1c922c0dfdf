"""Talking to the broker, for producers and workers alike. Nothing here promises delivery."""

from toolfleet_producers.broker.listener import Listener
from toolfleet_producers.broker.publisher import Publisher
from toolfleet_producers.broker.sender import Sender
from toolfleet_producers.broker.topology import Broker

__all__ = ["Broker", "Listener", "Publisher", "Sender"]
