"""Setting up and running workers."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import Annotated, Literal

import typer

from toolfleet_contracts import Actor, ConfigurationError, ToolSpec, formats
from toolfleet_producers.broker import Broker
from toolfleet_workers.cli.common import App, load_fleet, out, plain, table
from toolfleet_workers.draining import needs
from toolfleet_workers.hooks import current_celery
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.settings import Settings
from toolfleet_workers.telemetry import logs
from toolfleet_workers.worker import Worker, worker_database


def migrate(
    app: Annotated[
        str | None, typer.Option("--app", "-A", envvar="TOOLFLEET_APP", help="Only if the fleet sets database_url.")
    ] = None,
) -> None:
    """Create the ledger's tables, or bring them up to this version."""
    fleet = load_fleet(app) if app else None
    settings = fleet.settings() if fleet else Settings.load()
    # A deploy runs this first, so failing here stops it while the old workers still run.
    if fleet and (unmet := [need for need in needs(fleet.tools.values(), settings) if need.is_unmet]):
        raise ConfigurationError(" ".join(f"{need.fault} {need.mend}" for need in unmet))
    with contextlib.closing(Database(settings.database_url, patience=86400, stall=600)) as database:
        before, after = migrations.migrate(database)
    done = f"is already at schema {after}" if before == after else f"is now at schema {after}"
    out.print(f"The ledger at {database.location} {done}.", soft_wrap=True)


def worker(
    app: App,
    queue: Annotated[
        list[str] | None, typer.Option("--queue", "-Q", help="A queue to serve; repeat it for more. By default, all.")
    ] = None,
    concurrency: Annotated[int | None, typer.Option("--concurrency", "-c", min=1, help="Handlers at once.")] = None,
    name: Annotated[str | None, typer.Option(help="Unique in the fleet. By default the host and the pid.")] = None,
    http_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve /livez, /readyz and /metrics here; 0 picks a port.")
    ] = None,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
    processes: Annotated[int, typer.Option(min=1, max=1024, help="Run and supervise so many; one for each core.")] = 1,
    supervisor: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a worker. SIGTERM lets it finish what it is running."""
    from toolfleet_workers.hosting.process import work

    fleet = load_fleet(app, runs_tools=True)
    options = {"concurrency": concurrency, "http_port": http_port}
    settings = fleet.settings(**{name: value for name, value in options.items() if value is not None})
    logs.start(log_level, settings, fleet.name)
    broker = Broker.shared(fleet.name, settings.broker_url, settings.keyring)
    queues = [name for names in queue or () for name in names.split(",")]
    if processes > 1:
        given = {"app": app, "queue": ",".join(queues), "concurrency": concurrency, "log-level": log_level}
        raise typer.Exit(_supervise(processes, name, given, settings))
    database, celery = worker_database(settings.database_url, settings), current_celery.current_app()
    with fleet.builder.in_use() as registry:
        worker = Worker(registry, settings, database, broker, queues=queues, name=name, application_celery=celery)
        for need in needs(registry.tools.values(), settings):
            if need.is_unmet and need.queue in worker.queues:
                logging.getLogger("toolfleet").error("%s %s", need.fault, need.mend)
        status = work(worker, fleet.lifespan, fleet.observers, supervisor)
    # The lease is given up, so a handler that outlived the grace period must not run on; Python would wait for it.
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)


def _supervise(count: int, name: str | None, options: Mapping[str, object], settings: Settings) -> int:
    from toolfleet_workers.hosting.supervisor import Supervisor

    def command(number: int) -> list[str]:
        own = {**options, "name": name and f"{name}-{number}"}
        given = [f"--{option}={value}" for option, value in own.items() if value]
        return [sys.executable, "-P", "-m", "toolfleet_workers", "worker", *given, "--supervisor"]

    return Supervisor(command, count, settings).run()


def tools(
    app: App,
    role: Annotated[list[str] | None, typer.Option(help="Only what an actor with these roles may use.")] = None,
    format: Annotated[str | None, typer.Option(help=f"Print declarations for one of: {formats.names()}.")] = None,
    strict: Annotated[bool, typer.Option(help="Declare them in the provider's strict mode.")] = False,
) -> None:
    """List the fleet's tools, each with its effect and its rough size in tokens."""
    actor = Actor(tenant="-", id="-", roles=frozenset(role or ()))
    shown = [tool for tool in load_fleet(app).tools.values() if not role or tool.visible_to(actor)]
    if format:
        print(json.dumps(formats.named(format).declare([tool.spec() for tool in shown], strict), indent=2))
        return
    listing = table("tokens", "tool", "effect", "roles", "approval", "queue", "description")
    listing.columns[0].justify, listing.columns[1].no_wrap = "right", True
    sizes = [_rough_tokens(tool.spec()) for tool in shown]
    for tool, size in zip(shown, sizes, strict=True):
        options = tool.options
        approval = (
            "always" if options.destructive or options.approval is True else options.may_need_approval and "sometimes"
        )
        cells = (
            f"~{size}",
            tool.name,
            options.effect,
            " and ".join(", ".join(sorted(roles)) for roles in tool.role_sets),
            approval or "",
        )
        listing.add_row(*map(plain, cells), options.queue, plain(tool.description.partition("\n")[0]))
    out.print(listing)
    out.print(f"Declaring {'it' if len(shown) == 1 else f'these {len(shown)}'} takes about {sum(sizes):,} tokens.")


def _rough_tokens(spec: ToolSpec) -> int:
    """By the rule of thumb of four bytes to a token, since each model has its own tokenizer."""
    return len(spec.model_dump_json(include={"name", "description", "parameters"}).encode()) // 4
