"""Watching a fleet."""

import typer

app = typer.Typer()
