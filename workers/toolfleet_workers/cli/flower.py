"""`toolfleet flower`: stock Flower on the fleet's channels, with safer defaults than its own."""

import contextlib
import contextvars
import ipaddress
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import typer

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker
from toolfleet_producers.tracing import stop_tracing
from toolfleet_workers.cli.common import FleetName, OptionalApp, fleet_without_tools, out, plain
from toolfleet_workers.telemetry import logs


def flower(
    context: typer.Context,
    app: OptionalApp = None,
    name: FleetName = None,
    address: Annotated[
        str | None, typer.Option(help="By default 127.0.0.1. Beyond loopback, set FLOWER_BASIC_AUTH=user:password.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 5555.")] = None,
) -> None:
    """Watch workers and calls in Flower, read-only. It also takes Flower's --option=value and FLOWER_* variables."""
    try:
        from flower import command
        from flower.app import Flower
        from flower.urls import settings as web_settings
    except ModuleNotFoundError:
        raise ConfigurationError('Flower is not installed. In a clone of toolfleet: pip install ".[flower]"') from None
    from toolfleet_workers.cli.flower_queues import queue_pages
    from toolfleet_workers.hosting.celery_internals import celery_app

    fleet = fleet_without_tools(app, name)
    settings = fleet.settings()
    logs.start("info", settings, fleet.name)
    broker = Broker.shared(fleet.name, settings.broker_url)
    celery = celery_app(broker)
    options = _options(command, context.args, address, port)

    # Flower's threads do not inherit this one's context, which keeps the application's Sentry out.
    class UntracedFlower(Flower):  # type: ignore[misc]
        pool_executor_cls = staticmethod(partial(ThreadPoolExecutor, initializer=stop_tracing))

    server = UntracedFlower(capp=celery, options=options, **web_settings)
    server.events.run = partial(contextvars.copy_context().run, server.events.run)
    # Flower would rebuild these from the connection, and take our transport's name for the scheme.
    server.broker_uri, server.broker_uri_with_password = broker.location, broker.kombu_url
    if broker.redis:
        server.add_handlers(".*", queue_pages(broker.redis, options.url_prefix))
    try:
        port = server.start_http_server()
    except OSError as error:
        raise ConfigurationError(f"Cannot listen on {options.address}:{options.port} ({error.strerror}).") from None
    host = f"[{options.address}]" if ":" in options.address else options.address
    where = options.unix_socket or f"http{'s' if options.certfile else ''}://{host}:{port}/{options.url_prefix or ''}"
    out.print(plain(f"Flower for {fleet.name} is at {where}"), soft_wrap=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        server.start()
    server.stop()


def _options(command: Any, arguments: list[str], address: str | None, port: int | None) -> Any:
    from tornado.options import Error

    options = command.options
    options.address, options.read_only, options.purge_offline_workers = "127.0.0.1", True, 300
    options.logging = "none"
    for argument in arguments:
        if not (argument.startswith("--") and command.is_flower_option(argument)):
            raise ConfigurationError(f"Flower has no option {argument.partition('=')[0]!r}. Write --option=value.")
    try:
        command.apply_env_options()
        command.apply_options("flower", arguments)
    except (Error, ValueError, OSError) as error:
        raise ConfigurationError(f"A Flower option or FLOWER_* variable is bad ({type(error).__name__}).") from None
    options.address = options.address if address is None else address
    options.port = options.port if port is None else port

    if not all(all(login.partition(":")) for login in options.basic_auth or ()):
        raise ConfigurationError("FLOWER_BASIC_AUTH is user:password, or several of those with commas between.")
    if not (options.basic_auth or options.auth):
        if not _is_loopback(options.address):
            raise ConfigurationError("Beyond loopback, Flower needs a login: set FLOWER_BASIC_AUTH=user:password.")
        if not options.read_only:  # any web page could post to it
            raise ConfigurationError("Unless it is read-only, Flower needs a login: set FLOWER_BASIC_AUTH.")
    command.extract_settings()
    command.setup_logging()
    return options


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
