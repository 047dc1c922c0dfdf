import os

import pytest

from examples import workspace
from tests.support.turns import call, one
from toolfleet_contracts import Call


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "secret.txt").write_text("secret")
    (root := outside / "work").mkdir()
    (outside / "work-other").mkdir()
    (root / "notes.txt").write_text("\ufeffhello")
    (root / "image.bin").write_bytes(b"\xff\xfe\x00")
    (root / "big.txt").write_text("x" * (workspace.MAX_BYTES + 1))
    (root / "leak").symlink_to(outside / "secret.txt")
    (root / "up").symlink_to(outside)
    (root / "alias").symlink_to(root / "notes.txt")
    (root / "loop").symlink_to(root / "loop")
    os.mkfifo(root / "pipe")
    return root


@pytest.fixture(scope="module")
def client(root):
    with workspace.fleet.testing(deps=root) as client:
        yield client


@pytest.mark.parametrize("path", ["notes.txt", "./notes.txt", "alias", "up/work/notes.txt"])
def test_a_good_path_is_read(client, path):
    assert one(client, call("read_file", path=path)).output == "hello"


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("missing.txt", "NOT_FOUND"),
        ("notes.txt/x", "NOT_FOUND"),
        ("../secret.txt", "OUTSIDE_WORKSPACE"),
        ("../missing.txt", "OUTSIDE_WORKSPACE"),
        ("../work-other", "OUTSIDE_WORKSPACE"),
        ("leak", "OUTSIDE_WORKSPACE"),
        ("up/secret.txt", "OUTSIDE_WORKSPACE"),
        ("loop", "UNREADABLE"),
        (".", "NOT_A_FILE"),
        ("pipe", "NOT_A_FILE"),
        ("image.bin", "NOT_TEXT"),
        ("big.txt", "TOO_LARGE"),
        ("a\x00b", "BAD_PATH"),
    ],
)
def test_each_bad_path_gets_its_own_answer(client, path, code):
    result = one(client, call("read_file", path=path))
    assert (result.status, result.code, result.output) == ("failed", code, None)


def test_an_absolute_path_outside_is_refused(client, root):
    assert one(client, call("read_file", path=str(root.parent / "secret.txt"))).code == "OUTSIDE_WORKSPACE"


def test_half_a_json_never_reaches_the_tool(client):
    result = one(client, Call("read_file", '{"path": "notes.txt"'))
    assert (result.status, result.code, result.attempts) == ("rejected", "INVALID_JSON", 0)
