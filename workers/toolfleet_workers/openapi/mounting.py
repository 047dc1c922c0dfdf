"""An OpenAPI document's operations as a fleet's tools.

What the document gets wrong costs only that operation. A mistake in the options is the caller's, and is raised.
"""

import copy
import difflib
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from toolfleet_contracts import ConfigurationError, Effect
from toolfleet_workers.openapi.calling import Caller
from toolfleet_workers.openapi.connection import Connection, fault_in_headers
from toolfleet_workers.openapi.document import Document, Source, Unusable, mapping, sequence, text
from toolfleet_workers.openapi.operations import HEADER_NAME, PLACEHOLDER, Operation, Shapes, operations_of
from toolfleet_workers.openapi.paths import Paths
from toolfleet_workers.openapi.signature import OperationSignature
from toolfleet_workers.tools import functions
from toolfleet_workers.tools.hooks import Hook
from toolfleet_workers.tools.tool import Tool, portable

log = logging.getLogger("toolfleet")

_STANDARD_KEY_HEADER = "Idempotency-Key"


class MountedApi(dict[str, Tool[..., Any]]):
    """The tools by `operationId`, or by a route such as "GET /pets" where that is missing or used twice."""

    def __init__(self) -> None:
        super().__init__()
        #: For each operation that could not be a tool, the reason.
        self.skipped: dict[str, str] = {}


@dataclass(frozen=True, repr=False)
class MountSettings:
    """See `mount_openapi`."""

    base_url: str | None
    auth: Callable[..., Any] | None
    headers: Mapping[str, str]
    hidden: Collection[str]
    shown: Collection[str]
    idempotency_header: str | None
    transport: Callable[[], httpx.AsyncBaseTransport] | None
    max_response_bytes: int
    max_schema_bytes: int

    def __post_init__(self) -> None:
        if self.auth is not None and not (callable(self.auth) and functions.takes(self.auth, "ctx")):
            raise TypeError('auth= is a function of (ctx) that returns headers, such as {"Authorization": ...}.')
        if self.transport is not None and not (callable(self.transport) and functions.takes(self.transport)):
            raise TypeError("transport= is a function without arguments that makes an async httpx transport.")
        if isinstance(self.hidden, str) or isinstance(self.shown, str):
            raise TypeError("hidden= and shown= are each a list of names, not one string.")
        if fault := fault_in_headers(self.headers):
            raise ValueError(f"headers= has {fault}.")
        if self.idempotency_header is not None and not HEADER_NAME.fullmatch(self.idempotency_header):
            raise ValueError("idempotency_header= is the name of a header.")
        if min(self.max_response_bytes, self.max_schema_bytes) < 1:
            raise ValueError("max_response_bytes and max_schema_bytes are at least 1.")


def mount(
    add_tool: Callable[..., Tool[..., Any]],
    source: Source,
    settings: MountSettings,
    prefix: str,
    only: Collection[str] | None,
    overrides: Mapping[str, Mapping[str, Any]],
    options: Mapping[str, Any],
) -> MountedApi:
    """Implements `mount_openapi`. `add_tool` registers one tool, and takes its signature and its options."""
    if isinstance(only, str):
        raise TypeError("only= is a list of names, not one string.")
    if any(given.keys() & {"batch", "isolation", "database"} for given in (options, *overrides.values())):
        raise ValueError("A mounted operation is one request, so it takes neither batch, isolation nor database.")
    document, mounted = Document(source), MountedApi()
    operations = operations_of(document, prefix, mounted.skipped)
    if not operations:
        why = next((f" {path}: {reason}." for path, reason in mounted.skipped.items()), "")
        raise ConfigurationError(f"The OpenAPI document has no operations under `paths`.{why}")
    keys = _keys_by_name(operations, prefix, {*(only or ()), *overrides})
    if len(own := {keys[name]: given for name, given in overrides.items()}) < len(overrides):
        raise ValueError("tools= names one operation twice.")
    wanted = None if only is None else {keys[name] for name in only}
    chosen = [each for each in operations if wanted is None or each.key in wanted]
    connection = Connection(_base_url(document, chosen, settings.base_url), settings.auth, settings.transport)
    key_header = settings.idempotency_header or _STANDARD_KEY_HEADER
    key_headers = {key_header.lower(), _STANDARD_KEY_HEADER.lower()}
    shapes, paths = Shapes(document, settings.hidden, settings.shown, settings.headers, key_headers), Paths(operations)
    shapes.check_hidden(operations)
    headers = {name: value.strip() for name, value in settings.headers.items()}
    if any(name.lower() in key_headers for name in headers):
        raise ValueError("headers= cannot set the idempotency key, which the fleet gives each call.")
    poll: Hook | None = None
    for operation in chosen:
        try:
            shape = shapes.of(operation)
        except Unusable as error:
            mounted.skipped[operation.key] = str(error)
            continue
        declares_key = any(name.lower() in key_headers for name in shape.key_headers)
        signature = OperationSignature(shape.arguments, settings.max_schema_bytes)
        given = _options(operation, signature, declares_key, options, own.get(operation.key, {}))
        changes, is_idempotent = given["effect"] != Effect.READ, given["effect"] == Effect.IDEMPOTENT
        if is_idempotent and not declares_key:  # many APIs take the header without declaring it
            shape.key_headers[key_header] = {}
        caller = Caller(
            connection, paths, operation, shape, headers, changes, is_idempotent, settings.max_response_bytes
        )
        mounted[operation.key] = tool = add_tool(prefix + operation.name, signature, caller.call, **given)
        # Inspecting each poll hook anew, as `tool.poll` does, would take a quarter of a large mount's time.
        poll = copy.copy(poll) if poll else Hook.named("poll", caller.poll, tool.name)
        poll.function = caller.poll
        tool.layers[-1].add_hook("poll", poll)
    for key, reason in mounted.skipped.items():
        log.warning("The operation %r is not mounted: %s.", key, reason[:300])
    return mounted


def _options(
    operation: Operation,
    signature: OperationSignature,
    declares_key: bool,
    shared: Mapping[str, Any],
    own: Mapping[str, Any],
) -> dict[str, Any]:
    """What the document says, then the mount's options, then the tool's own."""
    effect = Effect.READ if operation.method in ("GET", "HEAD") else Effect.IDEMPOTENT if declares_key else Effect.WRITE
    given = {"description": operation.description, "effect": effect, **shared, **own}
    if not isinstance(tags := given.get("tags", ()), str):  # which registration refuses
        given["tags"] = {*tags, *operation.tags}
    may_be_cached = given["effect"] == Effect.READ and not (given.get("secret") or signature.secrets(frozenset()))
    if "cache" not in own and not may_be_cached:
        given.pop("cache", None)
    return given


def _keys_by_name(operations: Sequence[Operation], prefix: str, named: Collection[str]) -> dict[str, str]:
    """An operation may be named by its key, its route or its tool's name."""
    keys = {portable(prefix + each.name): each.key for each in operations}
    keys |= {each.route: each.key for each in operations} | {each.key: each.key for each in operations}
    # A misspelled name would leave a tool without its approval or its roles.
    for name in sorted(set(named) - keys.keys()):
        if sharing := [each.route for each in operations if each.raw.get("operationId") == name]:
            raise ValueError(f"Several operations have the id {name!r}. Name one by its route: {', '.join(sharing)}.")
        nearest = difflib.get_close_matches(name, [each.key for each in operations], n=5, cutoff=0)
        raise ValueError(f"The OpenAPI document has no operation {name!r}. The nearest are: {', '.join(nearest)}.")
    return keys


def _base_url(document: Document, operations: Sequence[Operation], given: str | None) -> httpx.URL:
    """Without `base_url`, the document must leave no choice, such as between a sandbox and the live API."""
    servers = {_servers(document, each) for each in operations}
    named = sorted({url for urls in servers for url in urls})
    if given is None:
        if len(servers) != 1 or len(named) != 1 or not named[0].startswith(("http://", "https://")):
            raise ConfigurationError(f"Pass base_url=. The document's servers are: {', '.join(named) or 'none'}.")
        given = named[0]
    elif len(servers) > 1 and not frozenset.intersection(*servers):
        log.warning(
            "The OpenAPI document puts its operations on different servers (%s), and all are sent to base_url. "
            "Mount each server's operations separately, with only=.",
            ", ".join(named),
        )
    try:
        url = httpx.URL(given)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or set("?#{") & set(str(given)):
        raise ValueError("base_url= is a URL such as https://api.example.com/v2. Credentials belong in auth=.")
    return url


def _servers(document: Document, operation: Operation) -> frozenset[str]:
    lists = (sequence(holder.get("servers")) for holder in (operation.raw, operation.shared, document.root))
    return frozenset(_url_of(mapping(server)) for server in next(filter(None, lists), ()))


def _url_of(server: Mapping[str, Any]) -> str:
    defaults = {name: text(mapping(each).get("default")) for name, each in mapping(server.get("variables")).items()}
    return PLACEHOLDER.sub(lambda match: defaults.get(match[1]) or match[0], text(server.get("url"))).rstrip("/") or "/"
