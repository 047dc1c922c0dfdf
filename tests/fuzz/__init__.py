"""Coverage-guided fuzzing of toolfleet's own parsers: `python -m tests.fuzz`."""
