"""Outputs are written as the data that they hold."""

import array
import base64
import collections
import dataclasses
import enum
import io
import json
import sqlite3
import tracemalloc
import types
from datetime import date

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from pydantic import BaseModel, Field, computed_field

from tests.support.turns import call, run
from toolfleet_workers import Batch, BatchItem
from toolfleet_workers.tools.cutting import cut
from toolfleet_workers.tools.lazy import unrolled
from toolfleet_workers.tools.masking import NO_SECRETS, Secrets
from toolfleet_workers.tools.outputs import encode

BINARY = {"bytes": 2, "base64": "+/8="}
LOST = "[a object that cannot be shown]"


def written(value, secrets=NO_SECRETS):
    return json.loads(encode(value, secrets, 10**6, 10**6).shown)


def sqlite_row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute("select 1 as id, 2 as id, x'fbff' as data").fetchone()
    connection.close()
    return row


def sqlalchemy_rows(query="select 1 as id"):
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        rows = connection.execute(sqlalchemy.text(query)).all()
    engine.dispose()
    return [rows[0], rows[0]._mapping]


class File(BaseModel):
    data: bytes
    token: str = Field("hidden", exclude=True)

    @computed_field
    def broken(self) -> int:
        raise RuntimeError


SALES = pd.DataFrame({"city": ["Oslo", "Oslo"], "n": [3, 4], "on": pd.to_datetime(["2026-01-02", None])})
CASES = [
    ([np.int64(3), np.bool_(True), np.float32(0.5), np.longdouble(2), np.str_("a")], [3, True, 0.5, 2, "a"]),
    ({np.int64(1): np.eye(2, dtype=int), date(2026, 1, 2): 1}, {"1": [[1, 0], [0, 1]], "2026-01-02": 1}),
    (np.array(["2026-01-02T03:04:05", "NaT"], "datetime64[ns]"), ["2026-01-02T03:04:05", None]),
    (np.array([(1, 0.5)], dtype=[("a", int), ("b", float)]), [{"a": 1, "b": 0.5}]),
    (SALES, [{"city": "Oslo", "n": 3, "on": "2026-01-02T00:00:00"}, {"city": "Oslo", "n": 4, "on": None}]),
    (SALES.groupby("city")[["n"]].sum(), [{"city": "Oslo", "n": 7}]),
    (SALES.groupby(["city", "n"]).count(), [{"city": "Oslo", "n": 3, "on": 1}, {"city": "Oslo", "n": 4, "on": 0}]),
    ([SALES.n, SALES.city.value_counts(), SALES.columns], [[3, 4], {"Oslo": 2}, ["city", "n", "on"]]),
    ([pd.NA, pd.NaT, pd.array([1, None])], [None, None, [1, None]]),
    (sqlite_row(), {"id": 1, "id_1": 2, "data": BINARY}),
    (sqlalchemy_rows("select 1 as id, 2 as id")[0], {"id": 1, "id_1": 2}),
    (pd.Series([3, 4], pd.period_range("2026-01", periods=2, freq="M")), {"2026-01": 3, "2026-02": 4}),
    (pd.cut(SALES.n, [0, 3, 9]).value_counts(), {"(0, 3]": 1, "(3, 9]": 1}),
    ([np.dtype("int64"), pd.Int64Dtype()], ["int64", "Int64"]),
    ({object(): 1, object(): 2}, {LOST: 1, f"{LOST}_1": 2}),
    (enum.Enum("Magic", {"A": b"\xfb\xff"}).A, BINARY),
    (types.MappingProxyType({"a": b"\x00\x01"}), {"a": {"bytes": 2, "base64": "AAE="}}),
    (dataclasses.make_dataclass("Blob", ["a"])(b"\x10"), {"a": {"bytes": 1, "base64": "EA=="}}),
    (sqlalchemy_rows(), [{"id": 1}, {"id": 1}]),
    ([{"a": 1}.keys(), {"a": 1}.items(), range(2), array.array("i", [1])], [["a"], [["a", 1]], [0, 1], [1]]),
    ([types.MappingProxyType({"a": 1}), collections.ChainMap({"a": 1}), types.SimpleNamespace(a=1)], [{"a": 1}] * 3),
    ([collections.deque([b"\xfb\xff"]), collections.UserString("ab")], [[BINARY], "ab"]),
    ([b"total 0\n", "é".encode(), memoryview(b"a")], ["total 0\n", "é", "a"]),
    (b"\x00\x01", {"bytes": 2, "base64": "AAE="}),
    ([1, object(), range(10**12)], [1, LOST, "[a range that cannot be shown]"]),
    (File(data=b"\xfb\xff"), {"data": BINARY, "broken": "[a value that cannot be shown]"}),
]


@pytest.mark.parametrize(("value", "data"), CASES)
def test_a_value_is_written_as_its_data_whatever_is_beside_it(value, data):
    assert written(value) == data
    assert written({"value": value, "bad": "\ud800"}) == {"value": data, "bad": "\ufffd"}


def test_a_buffer_is_written_whole_wherever_its_position_is():
    text, data = io.StringIO(), io.BytesIO()
    text.write("a\nb")
    data.write(b"\xfb\xff")
    assert written(unrolled({"text": text, "data": data})) == {"text": "a\nb", "data": BINARY}


def test_an_output_is_lost_if_notes_are_its_only_values():
    def lost(value):
        return encode(value, NO_SECRETS, 1000, 1000).unwritten

    assert lost({"user": object()}) == lost({"users": [object(), object()]}) == lost([[object()]]) == "object"
    assert lost({"n": 0, "user": object()}) is lost({"errors": [], "user": object()}) is None


def test_a_secret_column_is_masked():
    assert written(pd.DataFrame({"pin": ["8842"]}), Secrets(frozenset({"pin"}))) == [{"pin": "**********"}]


def test_a_read_whose_whole_output_is_lost_fails_and_its_author_is_told(start, fleet, caplog):
    values = {"whole": object(), "list": [object()], "part": [1, object()]}
    for effect in ("read", "write"):
        fleet.add_tool(name=effect, description="Do.", schema={}, handler=lambda _, a: values[a["v"]], effect=effect)

    @fleet.tool(effect="read", batch=Batch(1))
    def batched(ctx, items: list[BatchItem[File]]):
        """Read."""
        items[0].succeed(object())

    calls = [*(call("read", v=name) for name in values), call("write", v="whole"), call("batched", data="")]
    results = run(start(), *calls).results
    assert [result.code for result in results] == ["TOOL_FAILED", "TOOL_FAILED", None, None, "TOOL_FAILED"]
    assert [results[2].output, results[3].output] == [[1, LOST], LOST]
    assert "read returned a object" in results[0].message
    assert "write returned a object" in caplog.text


def test_a_string_may_be_cut_anywhere():
    value = 'a"\\é\n\x01😀' * 3
    for size in range(2, 60):
        for text in (json.dumps(value, ensure_ascii=False), json.dumps(value)):
            assert len((kept := cut(text.encode(), size).text).encode()) <= size
            assert value.startswith(json.loads(kept))
        output = encode(value, NO_SECRETS, size, size + 3)
        assert value.startswith(json.loads(output.shown)) and value.startswith(json.loads((output.whole or output)[0]))


def test_a_large_output_is_copied_once_as_bytes_and_once_as_text():
    value = "x" * 4_000_000
    tracemalloc.start()
    try:
        output = encode(value, NO_SECRETS, 64_000, 8_000_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(output.whole.body) == len(value) + 2
    assert peak < 2.2 * len(value)


def test_a_secret_in_binary_output_is_masked():
    output = encode({"file": b"\xff\x00pin=hunter22\xfe"}, Secrets(values=frozenset({"hunter22"})), 1000, 1000)
    assert base64.b64decode(json.loads(output.shown)["file"]["base64"]) == b"\xff\x00pin=**********\xfe"


def test_a_secret_is_masked_however_a_url_encodes_it():
    echoed = ["p%20w%2F%2B", "p%20w/%2B", "p+w%2F%2B"]
    assert written(echoed, Secrets(values=frozenset({"p w/+"}))) == ["**********"] * 3
