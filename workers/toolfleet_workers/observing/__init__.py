"""How a worker feeds its observers. The interface that they implement is in `observer.py`."""
