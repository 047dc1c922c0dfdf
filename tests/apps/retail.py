"""The tau-bench tools, as stubs that record each entry and return what they were asked."""

import json
import os
from pathlib import Path

from tests.apps.counter import enter
from toolfleet_workers import Fleet

fleet = Fleet(os.environ["FLEET"])


def stub(name):
    return lambda ctx, arguments: enter(name, ctx.idempotency_key) | {"tool": name, "arguments": arguments}


for domain, tools in json.loads(Path(os.environ["TOOLS"]).read_text()).items():
    for tool in (declaration["function"] for declaration in tools):
        name = f"{domain}.{tool['name']}"
        fleet.add_tool(name=name, description=tool["description"], schema=tool["parameters"], handler=stub(name))
