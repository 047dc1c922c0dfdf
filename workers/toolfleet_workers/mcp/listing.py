"""Keeps one odd tool from spoiling a server's list, which the SDK would refuse as a whole."""

from typing import Any

from mcp.client import MCPMessage, SendNext

#: In a listed tool's `_meta`: its input schema exactly as the server sent it.
SCHEMA_KEY = "toolfleet/schema"


async def tolerate_odd_tools(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """A client's middleware that cuts each listed tool down to what a mount uses, in a form that the SDK takes."""
    result = await send(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    return result | {"tools": [_well_formed(tool if isinstance(tool, dict) else {}) for tool in result["tools"]]}


def _well_formed(tool: dict[str, Any]) -> dict[str, Any]:
    texts = {key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)}
    schema = tool.get("inputSchema")
    # The SDK reads the properties, to find the arguments that it must repeat in headers.
    properties = schema.get("properties") if isinstance(schema, dict) else None
    kept = (
        {name: each for name, each in properties.items() if isinstance(each, dict)} if type(properties) is dict else {}
    )
    return {"name": "", **texts, "inputSchema": {"type": "object", "properties": kept}, "_meta": {SCHEMA_KEY: schema}}
