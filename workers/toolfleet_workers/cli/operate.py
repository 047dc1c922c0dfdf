"""The commands for operating a fleet."""

import typer

from toolfleet_workers.cli import controls, doctor, flower, retire, status

app = typer.Typer()
app.command()(status.status)
app.command()(doctor.doctor)
app.command()(retire.retire)
app.add_typer(controls.app)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(flower.flower)
