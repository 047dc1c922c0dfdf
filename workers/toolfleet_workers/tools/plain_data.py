"""Finding the data in objects that pydantic cannot write, such as arrays, tables, database rows and views.

They are known by their protocols, so no library is imported. An object that only has attributes is not opened up,
because it may be a client or an ORM entity that holds credentials.
"""

import base64
import re
from collections import UserString
from collections.abc import Iterable, Mapping, Sized
from enum import Enum
from numbers import Complex, Integral, Real
from types import SimpleNamespace
from typing import Any

#: A lazy collection, such as a range, may be longer than any memory.
_MAX_ITEMS = 5_000_000
_CONTROL = re.compile(rb"[\x00-\x07\x0e-\x1a]")
_FINER_THAN_PYTHON = ("[ns]", "[ps]", "[fs]", "[as]")
#: The attributes of a period, an interval, a pandas dtype and a NumPy dtype. The text of each is all of its data.
_WRITTEN_AS_TEXT = (
    ("start_time", "end_time", "freqstr", "ordinal"),
    ("left", "right", "closed_left", "closed_right"),
    ("construct_array_type", "kind"),
    ("isnative", "kind"),
)


def data_in(value: Any) -> Any:
    """Returns what the object holds, one level deep. Raises an exception if it is not known to hold data."""
    kind = type(value)
    if isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.format == "B"):
        return _of_bytes(bytes(value))
    if kind.__name__ in ("NAType", "NaTType"):  # pandas's missing values, which have no protocol
        return None
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, UserString):
        return value.data
    if isinstance(value, Enum):
        return value.value
    if any(all(hasattr(kind, name) for name in names) for names in _WRITTEN_AS_TEXT):
        return str(value)
    if hasattr(kind, "dtype") and hasattr(kind, "tolist") and not hasattr(kind, "index"):
        return _of_array(value)
    if isinstance(value, Complex):
        return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else str(value)
    if not isinstance(value, Sized) or len(value) > _MAX_ITEMS:
        raise TypeError(kind.__name__)
    return _of_collection(value)


def _of_collection(value: Any) -> Any:
    kind = type(value)
    if hasattr(kind, "_asdict") and hasattr(kind, "_fields"):  # a row of SQLAlchemy's, where a join may repeat a name
        return dict(zip(distinct(value._fields), value, strict=True))
    for method in ("to_dicts", "to_pylist", "_asdict"):  # Polars and Arrow, and other records
        if hasattr(kind, method):
            return getattr(value, method)()
    if hasattr(kind, "itertuples"):
        return _of_table(value)
    if hasattr(kind, "index") and hasattr(kind, "tolist") and hasattr(kind, "items"):  # a pandas Series
        if _only_numbers_rows(value.index):
            return value.tolist()
        return dict(value.items()) if value.index.is_unique else list(value.items())
    if isinstance(value, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__")):
        names = list(value.keys())
        if len(set(names)) < len(names) and not isinstance(value, Mapping):  # a row of a join
            return dict(zip(distinct(names), value, strict=True))
        return {name: value[name] for name in names}
    return list(value)


def _of_bytes(data: bytes) -> str | dict[str, Any]:
    if not _CONTROL.search(data):
        try:
            return data.decode()
        except UnicodeDecodeError:
            pass
    return {"bytes": len(data), "base64": base64.b64encode(data).decode()}


def _of_array(array: Any) -> Any:
    """An array or a scalar of NumPy's, or of a library that follows it."""
    if isinstance(size := getattr(array, "size", 0), int) and size > _MAX_ITEMS:
        raise TypeError(type(array).__name__)
    if names := getattr(array.dtype, "names", None):
        return list(array) if array.ndim else {name: array[name] for name in names}
    if (dtype := str(array.dtype)).endswith(_FINER_THAN_PYTHON):  # `tolist` would give a count of those units
        array = array.astype(f"{dtype[:-4]}[us]")
    data = array.tolist()
    return float(data) if type(data) is type(array) else data


def _of_table(table: Any) -> list[dict[Any, Any]]:
    """A pandas DataFrame as its rows. The index comes first, unless it only numbers them."""
    rows = table.itertuples(index=False, name=None)
    names = list(table.columns)
    if not _only_numbers_rows(table.index):
        names[:0] = ("index" if name is None else name for name in table.index.names)
        labels = table.index if table.index.nlevels > 1 else zip(table.index)
        rows = (label + row for label, row in zip(labels, rows, strict=False))
    names = distinct(names)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _only_numbers_rows(index: Any) -> bool:
    return index.name is None and index.dtype.kind == "i" and index.tolist() == list(range(len(index)))


def distinct(names: Iterable[Any]) -> list[Any]:
    """The names of columns, with a repeated one numbered so that it does not replace the first."""
    kept: dict[Any, None] = {}
    for position, name in enumerate(names):
        while name in kept:
            name = f"{name}_{position}"
        kept[name] = None
    return list(kept)
