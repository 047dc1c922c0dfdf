"""A document's operations: their names, and which of their parameters the model fills."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from toolfleet_contracts.text import digest
from toolfleet_workers.openapi.bodies import Body, body_of
from toolfleet_workers.openapi.document import Document, Json, Unusable, flag, mapping, sequence, text
from toolfleet_workers.openapi.keywords import LONGEST_DESCRIPTION
from toolfleet_workers.openapi.schemas import Schemas
from toolfleet_workers.openapi.signature import Argument
from toolfleet_workers.openapi.styles import STYLES
from toolfleet_workers.tools.tool import portable
from toolfleet_workers.upstream.credentials import is_credential

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
#: Headers that frame or route a request, or that change its method.
_PROTOCOL_HEADERS = re.compile(
    r"accept(-encoding)?|content-(type|length|encoding)|host|connection|keep-alive|te|trailer|transfer-encoding|upgrade"
    r"|expect|(x-)?forwarded.*|x-real-ip|x-(original|rewrite)-ur[il]|x-(http-)?method(-override)?"
)
#: A model would invent these, and use one twice. The fleet fills them, whether or not they make a repeat safe.
_KEY_HEADERS = re.compile(r".*idempoten.*|.*request-?id")
#: OpenAI refuses a longer description.
_LONGEST_TOOL_DESCRIPTION = 1000


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    location: str
    style: str
    explode: bool
    is_json: bool


@dataclass
class Operation:
    method: str
    path: str
    raw: Json
    #: What its path has for all its operations.
    shared: Json
    #: Its `operationId` if that is its alone, and otherwise its `route`.
    key: str = ""
    #: Its tool's name, without the prefix.
    name: str = ""

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def tags(self) -> list[str]:
        return [tag for tag in map(text, sequence(self.raw.get("tags"))) if 0 < len(tag) <= 128 and tag.isprintable()]

    @property
    def description(self) -> str:
        own = [text(self.raw.get(name)) for name in ("summary", "description")]
        summary, details = own if any(own) else [text(self.shared.get(name)) for name in ("summary", "description")]
        whole = details if details.startswith(summary.rstrip(".")) else f"{summary}\n\n{details}".strip()
        mark = "Deprecated. " if flag(self.raw.get("deprecated")) else ""
        return text(mark + (whole or self.route), _LONGEST_TOOL_DESCRIPTION)


@dataclass
class Shape:
    """What an operation's requests are made of."""

    arguments: dict[str, Argument] = field(default_factory=dict)
    #: By the names of their arguments.
    parameters: dict[str, Parameter] = field(default_factory=dict)
    body: Body | None = None
    #: The parameters that only `auth` can fill: their names and locations, by their names in lower case.
    hidden: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: The headers that get the call's idempotency key, with their schemas' keywords.
    key_headers: dict[str, Json] = field(default_factory=dict)
    accept: str = "*/*"
    #: The redirects that it documents as its success.
    successes: Collection[int] = ()


def operations_of(document: Document, prefix: str, skipped: dict[str, str]) -> list[Operation]:
    """Names depend on the whole document and not on its order, so a name never passes to another operation."""
    found = []
    for path, item in mapping(document.root.get("paths")).items():
        try:
            shared = {} if str(path).startswith("x-") else document.resolved(item)
        except Unusable as error:
            skipped[str(path)] = str(error)
            continue
        methods = (method for method, raw in shared.items() if method in _METHODS and isinstance(raw, Mapping))
        found += [Operation(method.upper(), text(path), shared[method], shared) for method in methods]
    ids = Counter(text(each.raw.get("operationId")) for each in found)
    for each in found:
        given = text(each.raw.get("operationId"))
        each.key = given if given and ids[given] == 1 else each.route
        by_route = re.sub(r"[\W_]+", "_", f"{each.method.lower()} {each.path}").strip("_")
        each.name = given if re.search("[A-Za-z0-9]", given) else by_route  # other letters would all become "_"
    aliases = Counter(portable(prefix + each.name) for each in found)
    for each in found:
        alias = portable(prefix + each.name)
        if aliases[alias] > 1 and alias != prefix + each.key:
            each.name += f"_{digest(each.route)[:8]}"
    return found


class Shapes:
    """hidden, shown, headers: see `mount_openapi`. key_headers: the idempotency key's names, in lower case."""

    def __init__(
        self,
        document: Document,
        hidden: Collection[str],
        shown: Collection[str],
        headers: Collection[str],
        key_headers: Collection[str],
    ) -> None:
        self._headers = {name.lower() for name in headers}
        self._document, self._schemas = document, Schemas(document)
        self._hidden = {name.lower() for name in hidden}
        self._shown = {name.lower() for name in shown}
        self._key_headers = key_headers
        self._api_keys: dict[str, tuple[str, str]] = {}
        for scheme in mapping(mapping(document.root.get("components")).get("securitySchemes")).values():
            with contextlib.suppress(Unusable):
                scheme = document.resolved(scheme)
                name, location = text(scheme.get("name")), text(scheme.get("in"))
                # A key that may go in a header or in the query is safer in the header.
                if name and location in STYLES and (location == "header" or name.lower() not in self._api_keys):
                    self._api_keys[name.lower()] = name, location

    def of(self, operation: Operation) -> Shape:
        """Raises `Unusable` for an operation that cannot be a tool."""
        if operation.method == "TRACE":
            raise Unusable("TRACE would echo the request's credentials")
        if not operation.path.startswith("/") or not operation.path.isprintable():
            raise Unusable("its path does not begin with a slash, or has a control character")
        shape, shown = Shape(hidden=dict(self._api_keys)), []
        request_body = self._document.resolved(operation.raw.get("requestBody"))
        if operation.method not in ("GET", "HEAD") or flag(request_body.get("required")):
            shape.body = body_of(request_body, self._schemas)
        for name, location, raw in self._declared(operation):
            lower = name.lower()
            sounds_like_key = _KEY_HEADERS.fullmatch(lower) and lower not in self._shown
            if location == "header" and (lower in self._key_headers or sounds_like_key):
                forms = self._schemas.of(raw.get("schema")).forms()
                shape.key_headers[name] = {key: value for form in forms for key, value in form.keywords.items()}
            elif self._is_hidden(name, location):
                shape.hidden[lower] = name, location
            elif location != "header" or not _PROTOCOL_HEADERS.fullmatch(lower):
                shown.append((name, location, raw))
        self._add_arguments(shape, shown)
        self._note_responses(shape, mapping(operation.raw.get("responses")))
        return shape

    def check_hidden(self, operations: Iterable[Operation]) -> None:
        """A misspelled name would leave its parameter to the model."""
        unseen = self._hidden - self._api_keys.keys()
        for operation in operations:
            if not unseen:
                return
            with contextlib.suppress(Unusable):
                unseen -= {name.lower() for name, _, _ in self._declared(operation)}
        if unseen:
            raise ValueError(f"hidden= names {min(unseen)!r}, which is no operation's parameter.")

    def _declared(self, operation: Operation) -> Iterator[tuple[str, str, Json]]:
        """An operation's parameter replaces its path's. The path itself decides which path parameters there are."""
        placeholders = PLACEHOLDER.findall(operation.path.partition("#")[0])
        found: dict[tuple[str, str], Json] = {(name, "path"): {"name": name} for name in placeholders}
        for each in (*sequence(operation.shared.get("parameters")), *sequence(operation.raw.get("parameters"))):
            raw = self._document.resolved(each)
            name, location = text(raw.get("name")), text(raw.get("in")).lower()
            if not name or location not in STYLES or (location == "header" and not HEADER_NAME.fullmatch(name)):
                raise Unusable(f"OpenAPI 3 has no parameter like {name!r} in {raw.get('in')!r}")
            if location != "path" or name in placeholders:
                found[name.lower() if location == "header" else name, location] = raw
        return ((text(raw["name"]), location, raw) for (_, location), raw in found.items())

    def _is_hidden(self, name: str, location: str) -> bool:
        api_key = self._api_keys.get(name.lower())
        is_api_key = api_key is not None and (api_key[1] == location or (location, name) == ("query", api_key[0]))
        sounds_like_one = is_credential(name, location) and name.lower() not in self._shown
        is_constant = location == "header" and name.lower() in self._headers
        return is_api_key or sounds_like_one or is_constant or name.lower() in self._hidden

    def _add_arguments(self, shape: Shape, shown: list[tuple[str, str, Json]]) -> None:
        """Where names clash, the path's parameter keeps its name, then the query's; the others get their location."""
        reserved = {"body"} if shape.body else set()
        own_names = {name for name, _, _ in shown}
        for name, location, raw in sorted(shown, key=lambda each: list(STYLES).index(each[1])):
            argument = name
            while argument in shape.arguments or argument in reserved or (argument != name and argument in own_names):
                argument += f"_{location}"
            media_type, media = next(iter(mapping(raw.get("content")).items()), ("", raw))
            node = self._schemas.of(mapping(media).get("schema", {} if media_type else _schema_beside(raw)))
            style = raw["style"] if raw.get("style") in STYLES[location] else STYLES[location][0]
            explode = flag(raw.get("explode", style == "form"))
            shape.parameters[argument] = Parameter(name, location, style, explode, "json" in text(media_type))
            required = location == "path" or flag(raw.get("required"))
            shape.arguments[argument] = Argument(node, required, text(raw.get("description"), LONGEST_DESCRIPTION))
        if shape.body:
            shape.arguments["body"] = shape.body.argument

    def _note_responses(self, shape: Shape, responses: Json) -> None:
        statuses = {str(status): response for status, response in responses.items()}
        offered: list[str] = []
        for status, response in statuses.items():
            with contextlib.suppress(Unusable):
                content = self._document.resolved(response).get("content") if status.startswith("2") else None
                offered += (text(name) for name in mapping(content))
        if json_types := [name for name in dict.fromkeys(offered) if "json" in name and re.fullmatch("[ -~]+", name)]:
            shape.accept = ", ".join([*json_types, "*/*;q=0.1"])
        # Beside a 2xx, a 302 may as well lead to a login page.
        has_2xx = any(status.startswith("2") for status in statuses)
        shape.successes = [status for status in ((303,) if has_2xx else (302, 303)) if str(status) in statuses]


def _schema_beside(parameter: Json) -> dict[str, Any]:
    """For a parameter without a schema. Documents converted from Swagger have its keywords on the parameter."""
    return {"type": "string"} | {key: parameter[key] for key in ("type", "items", "enum") if key in parameter}
