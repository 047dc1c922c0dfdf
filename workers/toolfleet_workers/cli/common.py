"""What the commands share: finding the fleet and its ledger, and printing text that is not to be trusted."""

import contextlib
import importlib
import json
import logging
import os
import sys
import unicodedata
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from toolfleet_contracts import ConfigurationError
from toolfleet_workers import mounts
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.hooks import django
from toolfleet_workers.hosting.embedded import default_ledger
from toolfleet_workers.ledger import encryption, migrations, releases
from toolfleet_workers.ledger.database import Database, sqlite_url
from toolfleet_workers.telemetry.reporting import report_nothing

App = Annotated[
    str, typer.Option("--app", "-A", envvar="TOOLFLEET_APP", help="The fleet, as module:attribute, such as shop:fleet.")
]
OptionalApp = Annotated[
    str | None, typer.Option("--app", "-A", envvar="TOOLFLEET_APP", help="The fleet, as module:attribute.")
]
FleetName = Annotated[
    str | None, typer.Option("--fleet", help="The fleet's name, in place of --app. None of its code is needed then.")
]
Ledger = Annotated[
    Path | None,
    typer.Option(help="A SQLite ledger. By default TOOLFLEET_DATABASE_URL, or else .toolfleet/<fleet>.db."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

STATUS_STYLES = {"succeeded": "green", "failed": "red", "rejected": "red", "unknown": "bold magenta"}


class Exit(IntEnum):
    OK = 0
    REFUSED = 1
    USAGE = 2
    BAD_LINES = 3
    CALLS_FAILED = 4
    CALLS_OPEN = 5
    UNAVAILABLE = 6
    INTERRUPTED = 130


def fleet_without_tools(app: str | None, name: str | None) -> Fleet:
    """Returns the fleet for a command that needs only its name and settings."""
    if name is not None:
        try:
            fleet = Fleet(name)
        except ValueError as error:
            raise ConfigurationError(str(error)) from None
        report_nothing()
        return fleet
    if not app:
        raise ConfigurationError("Name the fleet with --fleet, or its application with --app or TOOLFLEET_APP.")
    with mounts.memory_first():
        return load_fleet(app)


def load_fleet(target: str, runs_tools: bool = False) -> Fleet:
    module_name, _, attribute = target.partition(":")
    if module_name.endswith(".py"):
        path = Path(module_name).resolve()
        folder, module_name = str(path.parent), path.stem
    else:
        folder = os.getcwd()
    if not all(part.isidentifier() for part in module_name.replace("-", "_").split(".")):
        raise ConfigurationError(f"--app is module:attribute, such as shop:fleet; got {target!r}.")
    sys.path.insert(0, folder)
    names_django_settings = bool(os.environ.get("DJANGO_SETTINGS_MODULE"))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            django.set_up()  # first, so that the module can import models
            module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(f"There is no module {module_name!r} in {folder} or on the Python path.") from None
    except Exception as error:
        if names_django_settings or not _is_django_unready(error):
            raise
        settings = os.environ.get("DJANGO_SETTINGS_MODULE") or "yourproject.settings"
        raise ConfigurationError(
            f"The module {module_name!r} uses Django, which was not set up because DJANGO_SETTINGS_MODULE was not set "
            f"when this command began. A default in celery.py or manage.py comes too late. "
            f"Run: export DJANGO_SETTINGS_MODULE={settings}"
        ) from None
    if not runs_tools:
        report_nothing()
    fleet = getattr(module, attribute or "fleet", None)
    if not isinstance(fleet, Fleet):
        raise ConfigurationError(f"The module {module_name!r} has no Fleet named {attribute or 'fleet'!r}.")
    fleet.builder.loaded_as(f"{module_name}:{attribute or 'fleet'}")
    return fleet


def _is_django_unready(error: Exception) -> bool:
    kinds = sys.modules.get("django.core.exceptions")
    return kinds is not None and (
        isinstance(error, kinds.AppRegistryNotReady)
        or (isinstance(error, kinds.ImproperlyConfigured) and "DJANGO_SETTINGS_MODULE" in str(error))
    )


@contextlib.contextmanager
def open_ledger(fleet: Fleet, ledger: Path | None = None) -> Iterator[Database]:
    """Open the ledger that the fleet's workers, or its embedded runs, write to."""
    url = fleet.settings().database_url
    path = ledger or default_ledger(fleet.name)
    if ledger and not ledger.is_file():
        raise ConfigurationError(f"There is no ledger at {ledger}.")
    with contextlib.closing(Database(sqlite_url(path) if ledger or (not url and path.exists()) else url)) as database:
        migrations.require_current(database, upgrade=database.is_sqlite)
        if keyring := fleet.settings().keyring:  # commands that read no payload work without keys
            encryption.use_keys(database, fleet.name, keyring)
        if not database.query(releases.refresh, fleet.registry) and not fleet.registry.app:
            err.print(
                f"No worker of a fleet named {fleet.name} has used this ledger. Is the name right?", soft_wrap=True
            )
        yield database


def start_logging(level: str = "WARNING") -> None:
    """Start logging. `level` applies only to toolfleet's logger, because other libraries' debug lines hold payloads."""
    logging.basicConfig(level="WARNING", format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("toolfleet").setLevel(level.upper())


def plain(value: object, style: str = "", limit: int | None = None) -> Text:
    """Prepare untrusted text for printing, by escaping characters that control a terminal or hide other text."""
    text = "" if value is None else str(value)
    if limit and len(text) > limit:
        text = text[: limit - 1] + "…"
    return Text("".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSEEN else c for c in text), style)


_UNSEEN = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def status(value: object) -> Text:
    return plain(value, STATUS_STYLES.get(str(value), "yellow"))


def table(*columns: str) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        made.add_column(column, overflow="fold")
    return made


def fields(**rows: object) -> Table:
    made = Table.grid(padding=(0, 2))
    made.add_column(style="bold", no_wrap=True)
    made.add_column(overflow="fold")
    for name, value in rows.items():
        if value is not None and value != "":
            made.add_row(name.replace("_", " "), value if isinstance(value, Text) else plain(value))
    return made


def print_json(value: Any) -> None:
    print(json.dumps(value, default=str))


def complain(message: str) -> None:
    err.print(plain(message, "red"), soft_wrap=True)
