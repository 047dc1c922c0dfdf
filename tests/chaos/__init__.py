"""Real workers, real faults, and an upstream that counts effects for itself. Run `python -m tests.chaos`."""
