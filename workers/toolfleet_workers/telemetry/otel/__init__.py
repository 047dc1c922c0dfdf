"""Spans for OpenTelemetry. Only `reporting` is imported unless the application has a tracer provider."""
