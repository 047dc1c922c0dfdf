"""How long a 2 MB OpenAPI document takes to mount. Its schemas all refer to each other, as a large API's do."""

import gc
import json
import random
import tempfile
import time
from pathlib import Path

import yaml

from toolfleet_workers import Fleet

SIZE = 2 * 1024 * 1024
WORDS = ["amount", "order", "customer", "paid", "owed", "currency", "settled", "the", "of", "in", "once", "its"]


def document(resources: int) -> dict:
    """Each resource has four operations, and a schema that leads to every other."""
    chance = random.Random(1)

    def described(schema):
        return schema | {"description": " ".join(chance.choices(WORDS, k=10))}

    def reference(number):
        return {"$ref": f"#/components/schemas/Thing{number % resources}"}

    def operation(name, number, **more):
        answer = {"description": "Done.", "content": {"application/json": {"schema": reference(number)}}}
        return described({"operationId": f"{name}Thing{number}", **more, "responses": {"200": answer}})

    paths, schemas = {}, {}
    for number in range(resources):
        fields = {f"text{n}": described({"type": "string", "maxLength": 80, "nullable": n == 0}) for n in range(6)}
        fields |= {
            "state": {"type": "string", "enum": WORDS[:5]},
            "code": {"type": "string", "pattern": f"^T{number}-"},
        }
        fields |= {"next": reference(number + 1), "owner": reference(chance.randrange(resources))}
        fields |= {"parts": {"type": "array", "items": reference(chance.randrange(resources))}}
        base = {"$ref": "#/components/schemas/Base"}
        schemas[f"Thing{number}"] = {"allOf": [base, {"type": "object", "properties": fields, "required": ["text1"]}]}
        filters = [described({"name": f"filter{n}", "in": "query", "schema": {"type": "string"}}) for n in range(3)]
        paths[f"/things{number}"] = {"get": operation("list", number, parameters=filters)}
        paths[f"/things{number}/{{id}}"] = {
            "parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}],
            "get": operation("get", number),
        }
        for path, method, name in ((f"/things{number}", "post", "create"), (f"/things{number}/{{id}}", "put", "set")):
            body = {"content": {"application/json": {"schema": reference(number)}}}
            paths[path][method] = operation(name, number, requestBody=body)
    schemas["Base"] = {"properties": {"id": {"type": "string", "readOnly": True}, "pin": {"format": "password"}}}
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}


def mounting() -> None:
    import toolfleet_workers.openapi.mounting  # noqa: F401 - so that the first row does not time the imports

    writers = {
        "json": lambda data: json.dumps(data, separators=(",", ":")),
        "yaml": lambda data: yaml.dump(json.loads(json.dumps(data)), Dumper=getattr(yaml, "CDumper", yaml.Dumper)),
    }
    print("| Document | Tools | Mounting | Declaring them all | Largest declaration |\n|---|---|---|---|---|")
    for suffix, write in writers.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"api.{suffix}")
            size = path.write_text(write(document(1 + SIZE * 100 // len(write(document(100))))))
            api = None
            gc.collect()  # what earlier rows and the writing have left is no part of this one
            began = time.perf_counter()
            api = Fleet("bench").mount_openapi(path, base_url="http://127.0.0.1")
            mounted = time.perf_counter()
            sizes = [len(tool.spec().model_dump_json()) for tool in api.values()]
            times = f"{mounted - began:.2f} s | {time.perf_counter() - mounted:.2f} s"
            print(f"| {size / 2**20:.1f} MB of {suffix.upper()} | {len(api):,} | {times} | {max(sizes) // 1024} KB |")


if __name__ == "__main__":
    mounting()
