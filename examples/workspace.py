"""A `read_file` tool that cannot leave its workspace.

python examples/workspace.py                                 # try it on a temporary folder
WORKSPACE=/srv/docs toolfleet worker --app examples/workspace.py
"""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from toolfleet_contracts import Actor, Call
from toolfleet_workers import Context, Fleet, ToolError

MAX_BYTES = 48 * 1024


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    yield Path(os.environ["WORKSPACE"])


fleet = Fleet("workspace", lifespan=workspace)


@fleet.tool(effect="read", timeout=5)
def read_file(
    ctx: Context, path: Annotated[str, Field(min_length=1, max_length=1024, description="Relative to the workspace.")]
) -> str:
    """Read a UTF-8 text file in the workspace. Not for folders, and not for files elsewhere."""
    if "\x00" in path:
        raise ToolError("BAD_PATH", "A path cannot hold NUL.", "fix_arguments")
    root = Path(os.path.realpath(ctx.deps))
    target = Path(os.path.realpath(root / path))
    # Check this first, so that the error does not reveal what exists outside the workspace.
    if not target.is_relative_to(root):
        raise ToolError("OUTSIDE_WORKSPACE", "That path leads outside the workspace.")
    try:
        with _open_below(root, target.relative_to(root)) as descriptor:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ToolError("NOT_A_FILE", "That is not a regular file.", "fix_arguments")
            content = os.read(descriptor, MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise ToolError("NOT_FOUND", "There is no such file in the workspace.", "fix_arguments") from None
    except OSError as error:
        raise ToolError("UNREADABLE", f"The file cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise ToolError("TOO_LARGE", f"The file is larger than {MAX_BYTES} bytes.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ToolError("NOT_TEXT", "The file is not UTF-8 text.") from None


@contextlib.contextmanager
def _open_below(root: Path, relative: Path) -> Iterator[int]:
    """Open the path one component at a time without following links, in case a link was made since the check."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        for part in relative.parts:
            parent, descriptor = (
                descriptor,
                os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor),
            )
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, fleet.testing(deps=Path(folder)) as client:
        Path(folder, "notes.txt").write_text("Returns are free for 30 days.")
        Path(folder, "shortcut").symlink_to(Path(folder).parent)
        texts = [
            '{"path": "notes.txt"}',
            '{"path": "old.txt"}',
            '{"path": "../x"}',
            '{"path": "shortcut/x"}',
            '{"path": "no',
        ]
        calls = [Call("read_file", text) for text in texts]
        turn = client.run(calls, actor=Actor(tenant="acme", id="u-17"), conversation="c-1", turn=1)
    for text, result in zip(texts, turn.results, strict=True):
        print(f"{text:24} {result.status:10} {result.code or result.output}")


if __name__ == "__main__":
    main()
