"""Serving a fleet over MCP."""

import typer

app = typer.Typer()
