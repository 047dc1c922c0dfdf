"""Running tools' code: on one asyncio loop, with threads for what is not async."""
