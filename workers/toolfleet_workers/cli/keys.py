"""The commands for encryption keys."""

import typer

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.encryption import VARIABLE, new_key
from toolfleet_workers.cli import common
from toolfleet_workers.cli.common import FleetName, Ledger, OptionalApp, err, out
from toolfleet_workers.ledger import encryption, rotation

app = typer.Typer(no_args_is_help=True, help="Make and rotate encryption keys.")


@app.command()
def new() -> None:
    """Print a new key, for TOOLFLEET_ENCRYPTION_KEYS. What it encrypts is lost with it, so keep a copy."""
    print(new_key())


@app.command()
def rotate(app: OptionalApp = None, name: FleetName = None, ledger: Ledger = None) -> None:
    """Encrypt the whole ledger with the first key, while the fleet runs. An interrupted run is resumed."""
    fleet, total = common.fleet_without_tools(app, name), 0
    if not (keyring := fleet.settings().keyring):
        raise ConfigurationError(f"Set {VARIABLE}, with the new key first. `toolfleet keys new` prints one.")
    with common.open_ledger(fleet, ledger) as database, err.status("Rotating") as status:
        for count in rotation.rotate(database, fleet.name, keyring):
            status.update(f"Rotating: {(total := total + count):,} turns so far")
    out.print(
        f"Rewrote {total:,} turns. The ledger now needs only the key {keyring.first}; backups still need their own.",
        soft_wrap=True,
    )


@app.command("list")
def list_keys(app: OptionalApp = None, name: FleetName = None, ledger: Ledger = None) -> None:
    """Show the ids of the keys that are given here, and which of them the ledger needs."""
    fleet = common.fleet_without_tools(app, name)
    with common.open_ledger(fleet, ledger) as database:
        state = database.query(encryption.read, fleet.name)
    keyring, listing = fleet.settings().keyring, common.table("key", "given here", "in the ledger")
    given, in_use = keyring.ids if keyring else [], state.in_use if state else []
    for key in dict.fromkeys([*given, *in_use]):
        use = "written with" if state and key == state.writing else "still needed" if key in in_use else "not needed"
        listing.add_row(key, "yes" if key in given else "no", use)
    out.print(listing)
    if not state:
        out.print("The ledger is not encrypted.")
    elif state.has_plain:
        out.print("Older turns are not encrypted yet. Run `toolfleet keys rotate`.")
