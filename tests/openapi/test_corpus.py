"""Real documents: every operation mounts, declares in every format, and sends what openapi-core accepts."""

import json
import re
import warnings
from dataclasses import replace
from urllib.parse import parse_qsl

import jsonschema_rs
import pytest
import yaml
from hypothesis import find, settings
from hypothesis import strategies as st
from werkzeug.datastructures import ImmutableMultiDict

from tests.openapi.mock_api import Reply
from tests.support.corpus import corpus_path
from tests.support.turns import call, run
from toolfleet_contracts import formats

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    from openapi_core import Config, OpenAPI
    from openapi_core.testing import MockRequest

FORMATS = {
    "date-time": "2026-01-31T12:00:00Z",
    "date": "2026-01-31",
    "email": "a@example.com",
    "uri": "https://example.com/a?b=c&d",
    "uuid": "4ef9a417-02e9-4d39-ad75-9611e0fcc33c",
}
#: Each document's operations, and how many of them are idempotent.
DOCUMENTS = {
    "paypal_payments.json": (7, 3),
    "petstore.yaml": (19, 0),
    "resend.yaml": (104, 2),
    "twilio_verify.json": (57, 0),
}
_matches = {}


def example(schema, root, full):
    """A value for a tool's schema, with all of its optional fields or with none."""
    if "$ref" in schema:
        return example(root["$defs"][schema["$ref"].rpartition("/")[2]], root, full)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[-1 if full and None not in schema.get("enum", ()) else 0]
    if "anyOf" in schema:
        own, branch = {key: each for key, each in schema.items() if key != "anyOf"}, schema["anyOf"][0]
        return example(own | branch if "$ref" not in branch else branch, root, full)
    kind = schema.get("type", "string")
    match kind if isinstance(kind, str) else next(each for each in kind if each != "null"):
        case "object":
            fields, required = schema.get("properties", {}), schema.get("required", ())
            return {name: example(each, root, full) for name, each in fields.items() if full or name in required}
        case "array":
            return [example(schema.get("items", {}), root, full)] * max(schema.get("minItems", 1), 1)
        case "boolean":
            return True
        case "integer" | "number":
            return schema.get("minimum", 1)
    if "pattern" not in schema:
        return (
            FORMATS.get(schema.get("format"))
            or "a b&c=é+".ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
        )
    if (key := json.dumps([schema.get(name) for name in ("pattern", "minLength", "maxLength")])) not in _matches:
        texts = st.from_regex(re.compile(schema["pattern"], re.ASCII), fullmatch=True)
        fits = jsonschema_rs.validator_for(schema).is_valid
        _matches[key] = find(texts, fits, settings=settings(phases=["generate"]))
    return _matches[key]


@pytest.mark.filterwarnings("ignore:::openapi_core")
@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_operation_of_a_real_document_makes_valid_requests(name, fleet, start, api):
    path = corpus_path(f"openapi/{name}")
    source = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    source["servers"] = [{"url": f"{api.url}/base"}]
    for item in source["paths"].values():
        item.pop("servers", None)
    # For 3.1, openapi-core reads a file as bytes and then refuses those as no string.
    files = {"application/octet-stream": lambda data, **_: data.decode()} if source["openapi"] >= "3.1" else None
    judge, reached = (
        OpenAPI.from_dict(source, Config(spec_validator_cls=None, extra_media_type_deserializers=files)),
        [],
    )

    def validate(seen):
        path, _, query = seen.target.partition("?")
        request = MockRequest(api.url, seen.method, path, headers=dict(seen.headers), data=seen.body or None)
        request.parameters.query = ImmutableMultiDict(parse_qsl(query, keep_blank_values=True))
        request.content_type = seen.headers.get("content-type", "")
        try:
            errors = list(judge.iter_request_errors(request))
        except Exception as error:
            errors = [error]
        reached.append(seen)
        return Reply(400, [f"{error!r} {error.__cause__}" for error in errors]) if errors else Reply(200, {})

    scheme = "Basic dXNlcjpwYXNzd29yZA==" if "twilio" in name else "Bearer a-token"
    tools = fleet.mount_openapi(
        path,
        base_url=f"{api.url}/base",
        auth=lambda ctx: {"Authorization": scheme, "api_key": "an-api-key"},
        idempotency_header="PayPal-Request-Id" if "paypal" in name else None,
    )
    effects = [tool.options.effect for tool in tools.values()]
    assert ((len(tools), effects.count("idempotent")), tools.skipped) == (DOCUMENTS[name], {})
    specs = [tool.spec() for tool in tools.values()]
    for format in formats.FORMATS.values():
        for strict in (False, True):
            declared = json.dumps(format.declare(specs, strict))
            assert all(f'"{spec.name}"' in declared for spec in specs)
    hidden = {"Idempotency-Key", "PayPal-Request-Id", "PayPal-Auth-Assertion", "api_key", "Authorization"}
    assert not any(hidden & tool.signature.names for tool in tools.values())

    api.replies(validate)
    client, faults, calls = start(), [], []
    for spec in specs:
        least, most = (example(spec.parameters, spec.parameters, full) for full in (False, True))
        calls += [call(spec.name, **arguments) for arguments in ([least] if least == most else [least, most])]
    for first in range(0, len(calls), 20):
        results = run(client, *calls[first : first + 20]).results
        faults += [f"{each.tool}: {each.message}" for each in results if each.status != "succeeded"]
    assert not faults, "\n".join(faults)
    assert len(reached) == len(calls)
    posted = next(each for each in reached if each.body and "json" in each.headers["content-type"])
    assert validate(replace(posted, body=b"1")).status == 400  # so the judge is awake
