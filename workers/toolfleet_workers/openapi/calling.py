"""A mounted operation's handler and `poll` hook: from arguments to a request, whose answer `upstream` judges."""

import contextlib
import hashlib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, quote

import httpx

from toolfleet_contracts import Code, NextStep
from toolfleet_workers.openapi import styles
from toolfleet_workers.openapi.connection import Connection
from toolfleet_workers.openapi.document import Json
from toolfleet_workers.openapi.field_names import exploded_keys, is_taken
from toolfleet_workers.openapi.job_urls import with_credentials, without_credentials
from toolfleet_workers.openapi.operations import Operation, Shape
from toolfleet_workers.openapi.paths import Paths
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError
from toolfleet_workers.upstream.exchange import Exchange, NoAnswer, same_origin
from toolfleet_workers.upstream.outcomes import outcome
from toolfleet_workers.upstream.polling import polled, unknown

#: What a cookie's value may hold. Few servers unescape one, so a credential keeps these as they are.
_COOKIE_MARKS = "!\"#$%&'()*+/:<=>?@[]^`{|}"


@dataclass(frozen=True, repr=False)
class Caller:
    connection: Connection
    paths: Paths
    operation: Operation
    shape: Shape
    headers: Mapping[str, str]
    changes: bool
    is_idempotent: bool
    max_response_bytes: int

    async def call(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        credentials = self._placed(given := await self.connection.prepare(ctx))
        try:
            request = self._request(ctx, arguments, credentials)
        except (ValueError, httpx.InvalidURL) as error:
            why = error if type(error) is ValueError else "a value is too long for a URL, or is not valid text"
            raise ToolError(Code.INVALID_ARGUMENTS, f"Nothing was sent: {why}.", NextStep.FIX_ARGUMENTS) from None
        exchange = self._exchange(ctx, request, credentials, self.changes)
        with _storable_job(given):
            return outcome(exchange, await exchange.arun(self.connection.send))

    async def poll(self, ctx: Context, args: Any, job: Json) -> Any:
        if not same_origin(httpx.URL(job["url"]), self.connection.base_url):  # a deploy has moved the API
            return unknown("API_MOVED")
        try:
            credentials = self._placed(given := await self.connection.prepare(ctx))
            url = with_credentials(job["url"], given)
            request = httpx.Request("GET", url, headers=self._headers(credentials, {}, []))
            request.headers["accept"] = "application/json, */*;q=0.1"
            exchange = self._exchange(ctx, request, credentials, changes=False)
            answer = await exchange.arun(self.connection.send)
        except (ToolError, NoAnswer):  # from a poll, a `ToolError` of `auth` would say that the work has failed
            raise Retry from None
        with _storable_job(given):
            return polled(exchange, answer, job)

    def _exchange(
        self, ctx: Context, request: httpx.Request, credentials: dict[str, dict[str, str]], changes: bool
    ) -> Exchange:
        return Exchange(
            ctx,
            request,
            changes,
            self.max_response_bytes,
            has_key=self.is_idempotent,
            successes=self.shape.successes,
            credentials=[value for place in credentials.values() for value in place.values()],
            query=credentials["query"],
        )

    def _placed(self, credentials: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """Sorts credentials by their location. One that the document does not place is a header."""
        placed: dict[str, dict[str, str]] = {location: {} for location in styles.STYLES}
        for given, value in credentials.items():
            name, location = self.shape.hidden.get(given.lower(), (given, "header"))
            placed[location][name] = value
        return placed

    def _request(
        self, ctx: Context, arguments: Mapping[str, Any], credentials: dict[str, dict[str, str]]
    ) -> httpx.Request:
        in_path = {name: styles.escaped(value) for name, value in credentials["path"].items()}
        headers: dict[str, str] = {}
        taken = self._taken_names()
        pairs: dict[str, list[tuple[str, str]]] = {"query": [], "cookie": []}
        for argument, parameter in self.shape.parameters.items():
            name, style, explode, value = parameter.name, parameter.style, parameter.explode, arguments.get(argument)
            if value is None and parameter.location != "path":
                continue
            value = styles.as_json(value) if parameter.is_json else value
            if parameter.location == "path":
                in_path[name] = styles.joined(name, value, style, explode)
            elif parameter.location == "header":
                if not (line := styles.joined(name, value, style, explode, escape=str)).isprintable():
                    raise ValueError(f"{argument!r} is a header, so it cannot have a line break or a control character")
                headers[name] = line.strip()
            else:
                written = styles.pairs(name, value, style, explode)
                if any(is_taken(key, taken, parameter.location) for key in exploded_keys(name, written)):
                    raise ValueError(f"a key of {argument!r} is the name of another parameter")
                pairs[parameter.location] += written
        if missing := [name for name, place in self.shape.hidden.values() if place == "path" and name not in in_path]:
            raise ToolError(Code.TOOL_FAILED, f"The tool's auth gave no {missing[0]}. Nothing was sent.")
        path, _, fixed = self.paths.filled(self.operation, in_path).partition("?")
        query = "&".join(filter(None, [fixed, styles.encoded(pairs["query"])]))
        url = f"{str(self.connection.base_url).rstrip('/')}{path}{'?' * bool(query)}{query}"
        content: dict[str, Any] = {}
        body = self.shape.body
        if body and (arguments.get("body") is not None or ("body" in arguments and body.argument.required)):
            of_body, content = body.written(arguments["body"], taken)
            headers |= of_body
        all_headers = self._headers(credentials, headers, pairs["cookie"])
        for name, rules in self.shape.key_headers.items():
            all_headers[name] = _fitting(ctx.idempotency_key, rules)
        request = httpx.Request(self.operation.method, url, headers=all_headers, **content)
        request.read()  # so that a fault in the body comes before anything is sent
        return request

    def _taken_names(self) -> set[str]:
        """An object's keys are the model's choice, and must not stand in for what hooks check elsewhere."""
        fixed = parse_qs(self.operation.path.partition("#")[0].partition("?")[2], keep_blank_values=True)
        return set(
            map(str.lower, [*(each.name for each in self.shape.parameters.values()), *self.shape.hidden, *fixed])
        )

    def _headers(
        self, credentials: dict[str, dict[str, str]], own: Mapping[str, str], cookies: list[tuple[str, str]]
    ) -> httpx.Headers:
        headers = httpx.Headers({"Accept": self.shape.accept, "User-Agent": "toolfleet"}, encoding="utf-8")
        for layer in (own, self.headers, credentials["header"]):
            for name, value in layer.items():
                headers[name] = value
        # Servers take the first of two cookies with one name, so the model's come last.
        of_auth = [(name, quote(value, _COOKIE_MARKS)) for name, value in credentials["cookie"].items()]
        crumbs = [headers.get("cookie"), styles.encoded([*of_auth, *cookies], "; ")]
        if cookie := "; ".join(filter(None, crumbs)):
            headers["Cookie"] = cookie
        return headers


@contextlib.contextmanager
def _storable_job(credentials: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except Deferred as deferred:
        if deferred.job:
            deferred.job["url"] = without_credentials(deferred.job["url"], credentials)
        raise


def _fitting(key: str, rules: Json) -> str:
    """The call's idempotency key, or a value made from it that the header's schema allows."""
    longest, is_uuid = (
        rules.get("maxLength", 255),
        "uid" in rules.get("format", "") or "{12}" in rules.get("pattern", ""),
    )
    if not is_uuid and "pattern" not in rules and rules.get("minLength", 0) <= len(key) <= longest:
        return key
    hashed = hashlib.sha256(key.encode()).digest()
    if is_uuid or rules.get("minLength") == 36:
        return str(uuid.UUID(bytes=hashed[:16], version=4))
    return hashed.hex()[: min(longest, max(32, rules.get("minLength", 0)))]
