"""The `toolfleet` command. Importing this module, or the package above it, must stay quick: see `main`."""

from toolfleet_workers.hosting.signals import die_on, shutdown_signals


def main() -> None:
    # The imports take seconds, and a container that is stopped meanwhile must not go on to start.
    die_on(*shutdown_signals())
    from toolfleet_workers.cli.commands import run_command

    run_command()
