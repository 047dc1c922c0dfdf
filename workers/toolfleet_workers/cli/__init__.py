"""The `toolfleet` command. Importing this module, or the package above it, must stay quick: see `main`."""

import gc

from toolfleet_workers.hosting.signals import die_on, shutdown_signals


def main() -> None:
    # The imports take seconds, and a container that is stopped meanwhile must not go on to start.
    die_on(*shutdown_signals())
    gc.disable()  # they make many objects and next to no garbage
    from toolfleet_workers.cli.commands import run_command

    gc.freeze()
    gc.enable()
    run_command()
