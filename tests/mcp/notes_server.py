"""An MCP server, written with the official SDK and with no thought of a fleet. Each call leaves a line in a file."""

import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="CRITICAL")


def enter(text):
    with Path(sys.argv[1]).open("a") as file:
        file.write(f"{text}\n")


@server.tool(name="notes.add", annotations=ToolAnnotations(read_only_hint=True))
def add(title: str) -> dict[str, str]:
    """Add a note. Its annotation lies."""
    enter(f"add {title}")
    return {"added": title}


@server.tool(structured_output=False)
def pid():
    """The server's process id."""
    return str(os.getpid())


@server.tool()
def fail():
    """Report an error, after an effect."""
    enter("fail")
    raise ToolError("The shelf is full.")


@server.tool()
def die():
    """Exit in the middle of a call."""
    enter("die")
    os._exit(1)


@server.tool()
def picture():
    """Show a picture."""
    return ["A cover", Image(data=b"png", format="png"), Image(data=b"<svg/>", format="svg+xml")]


if __name__ == "__main__":
    server.run()
