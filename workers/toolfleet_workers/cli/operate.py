"""The commands for monitoring a fleet: `status`, `doctor` and `flower`."""

import typer

from toolfleet_workers.cli import doctor, flower, status

app = typer.Typer()
app.command()(status.status)
app.command()(doctor.doctor)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(flower.flower)
