"""From the broker into the worker: messages, the requests in them, and the replies."""
