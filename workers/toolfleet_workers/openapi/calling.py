"""A mounted operation's handler and `poll` hook: from arguments to a request, whose answer `upstream` judges."""

import hashlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from toolfleet_contracts import Code, NextStep
from toolfleet_workers.openapi import styles
from toolfleet_workers.openapi.connection import Connection
from toolfleet_workers.openapi.document import Json
from toolfleet_workers.openapi.operations import Operation, Shape
from toolfleet_workers.openapi.paths import Paths
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.upstream.credentials import is_credential
from toolfleet_workers.upstream.exchange import Exchange, NoAnswer, same_origin
from toolfleet_workers.upstream.outcomes import outcome
from toolfleet_workers.upstream.polling import polled, unknown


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
        credentials = self._placed(await self.connection.prepare(ctx))
        try:
            request = self._request(ctx, arguments, credentials)
        except (ValueError, httpx.InvalidURL) as error:
            why = error if type(error) is ValueError else "a value is too long for a URL, or is not valid text"
            raise ToolError(Code.INVALID_ARGUMENTS, f"Nothing was sent: {why}.", NextStep.FIX_ARGUMENTS) from None
        exchange = self._exchange(ctx, request, credentials, self.changes)
        return outcome(exchange, await exchange.arun(self.connection.send))

    async def poll(self, ctx: Context, args: Any, job: Json) -> Any:
        if not same_origin(url := httpx.URL(job["url"]), self.connection.base_url):  # a deploy has moved the API
            return unknown("API_MOVED")
        try:
            credentials = self._placed(await self.connection.prepare(ctx))
            request = httpx.Request("GET", url, headers=self._headers(credentials, {}, []))
            request.headers["accept"] = "application/json, */*;q=0.1"
            exchange = self._exchange(ctx, request, credentials, changes=False)
            answer = await exchange.arun(self.connection.send)
        except (ToolError, NoAnswer):  # from a poll, a `ToolError` of `auth` would say that the work has failed
            raise Retry from None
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
                if any(key != name and self._is_taken(key, parameter.location) for key, _ in written):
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
            of_body, content = body.written(arguments["body"])
            headers |= of_body
        all_headers = self._headers(credentials, headers, pairs["cookie"])
        for name, rules in self.shape.key_headers.items():
            all_headers[name] = _fitting(ctx.idempotency_key, rules)
        request = httpx.Request(self.operation.method, url, headers=all_headers, **content)
        request.read()  # so that a fault in the body comes before anything is sent
        return request

    def _is_taken(self, key: str, location: str) -> bool:
        """An exploded object's keys are the model's choice, and must not stand in for what hooks check elsewhere."""
        others = {each.name.lower() for each in self.shape.parameters.values()}
        return key.lower() in {*others, *self.shape.hidden, "_method"} or is_credential(key, location)

    def _headers(
        self, credentials: dict[str, dict[str, str]], own: Mapping[str, str], cookies: list[tuple[str, str]]
    ) -> httpx.Headers:
        headers = httpx.Headers({"Accept": self.shape.accept, "User-Agent": "toolfleet"}, encoding="utf-8")
        for layer in (own, self.headers, credentials["header"]):
            for name, value in layer.items():
                headers[name] = value
        # Servers take the first of two cookies with one name, so the model's come last.
        crumbs = [headers.get("cookie"), styles.encoded([*credentials["cookie"].items(), *cookies], "; ")]
        if cookie := "; ".join(filter(None, crumbs)):
            headers["Cookie"] = cookie
        return headers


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
