"""The model-based test: real workers, stepped by hand on a simulated clock, judged by the upstream's record."""
