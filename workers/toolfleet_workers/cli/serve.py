"""The HTTP server."""

import typer

app = typer.Typer()
