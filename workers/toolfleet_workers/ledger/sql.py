"""SQL that the two databases spell differently: the clock, and many rows in one parameter.

Sending rows as one JSON array makes a statement's text the same for any number of them, so it is
planned once, and a transaction costs the same round trips for a thousand calls as for one.

This is the only module that uses private parts of SQLAlchemy.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import orjson
from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Double,
    Select,
    Table,
    Text,
    Update,
    bindparam,
    literal_column,
    select,
    true,
    tuple_,
    update,
)
from sqlalchemy.dialects.postgresql import Insert, insert
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.sql.visitors import InternalTraversal

#: The start of the name of every parameter that holds rows.
ROWS = "rows_"
#: A turn's id above this is provisional. It counts into the real ids, which the setting `NEW_IDS` lists.
PROVISIONAL, NEW_IDS = 2**62, "toolfleet.new_ids"
_numbers = itertools.count()


class Clock(FunctionElement[float]):
    type = Double()
    inherit_cache = True


POSTGRESQL_CLOCK = "date_part('epoch', statement_timestamp())"
#: The Julian day on which 1970 began.
EPOCH_DAY = 2440587.5


@compiles(Clock)
def _clock(element: Clock, compiler: SQLCompiler, **options: Any) -> str:
    on_sqlite = compiler.dialect.name == "sqlite"
    return f"((julianday('now') - {EPOCH_DAY}) * 86400.0)" if on_sqlite else POSTGRESQL_CLOCK


class Folded(FunctionElement[str]):
    """A text without its case and its outer spaces. SQLite folds only ASCII letters."""

    type = Text()
    inherit_cache = True


@compiles(Folded)
def _folded(element: Folded, compiler: SQLCompiler, **options: Any) -> str:
    folded = f"lower(trim({compiler.process(element.clauses, **options)}))"
    return folded if compiler.dialect.name == "sqlite" else f'{folded} COLLATE "C"'


class _Elements(FunctionElement[Any]):
    name = "elements"
    inherit_cache = True


@compiles(_Elements)
def _elements(element: _Elements, compiler: SQLCompiler, **options: Any) -> str:
    array = compiler.process(element.clauses, **options)
    on_sqlite = compiler.dialect.name == "sqlite"
    return f"json_each({array})" if on_sqlite else f"jsonb_array_elements(CAST({array} AS jsonb))"


class _Field(ColumnElement[Any]):
    _traverse_internals: ClassVar[Any] = [  # type: ignore[misc]
        ("row", InternalTraversal.dp_clauseelement),
        ("index", InternalTraversal.dp_plain_obj),
        ("type", InternalTraversal.dp_type),
        ("is_turn_id", InternalTraversal.dp_plain_obj),
    ]

    def __init__(self, row: ColumnElement[Any], index: int, like: Column[Any]) -> None:
        self.row, self.index, self.type = row, index, like.type
        self.is_turn_id = like.key == "turn_id"

    @property
    def _from_objects(self) -> Any:
        return self.row._from_objects


@compiles(_Field)
def _field(element: _Field, compiler: SQLCompiler, **options: Any) -> str:
    row = compiler.process(element.row, **options)
    if compiler.dialect.name == "sqlite":
        return f"json_extract({row}, '$[{element.index}]')"
    kind = element.type.compile(compiler.dialect).partition(" COLLATE")[0]
    value = f"CAST({row} ->> {element.index} AS {kind})"
    if element.is_turn_id and getattr(compiler.dialect, "provisional_ids", False):
        real = f"split_part(current_setting('{NEW_IDS}'), ',', ({value} - {PROVISIONAL})::int)::bigint"
        return f"CASE WHEN {value} > {PROVISIONAL} THEN {real} ELSE {value} END"
    return value


def _rows() -> Any:
    # Each use gets a parameter of its own, so that several statements can be sent as one.
    return _Elements(bindparam(f"{ROWS}{next(_numbers)}", type_=Text)).table_valued("value", name="given")


def given(*columns: Any) -> dict[str, ColumnElement[Any]]:
    """Returns, by name, the fields of the rows that `Tx.run_rows` passes. Each row is a tuple in this order."""
    rows = _rows()
    return {column.key: _Field(rows.c.value, index, column) for index, column in enumerate(columns)}


class _Among(ColumnElement[bool]):
    _traverse_internals: ClassVar[Any] = [  # type: ignore[misc]
        ("column", InternalTraversal.dp_clauseelement),
        ("values", InternalTraversal.dp_clauseelement),
    ]
    _is_implicitly_boolean = True
    type = Boolean()

    def __init__(self, column: Column[Any], values: ColumnElement[Any]) -> None:
        self.column, self.values = column, values

    def self_group(self, against: Any = None) -> "_Among":
        return self


@compiles(_Among)
def _among(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in (element.column, element.values))
    return f"{column} IN {values}" if compiler.dialect.name == "sqlite" else f"{column} = ANY(ARRAY{values})"


def among(first: Column[Any], *others: Column[Any]) -> ColumnElement[bool]:
    """Whether these columns equal one of the given rows; an index must start with the first.

    PostgreSQL would make a join of a plain `IN`, and scan a table that it believes to be nearly empty.
    """
    fields = given(first, *others)
    found = _Among(first, select(fields[first.key]).scalar_subquery())
    return found & tuple_(first, *others).in_(select(*fields.values())).is_(true()) if others else found


def unindexed(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """The same condition, in a form that no index serves. PostgreSQL can still estimate how many rows meet it."""
    return condition.is_(true())


class PerRow:
    """A statement that `Tx.run_each` runs once for each of some rows of values.

    PostgreSQL gets them all at once, as a lateral join. SQLite has no such join, and no round trips to save.

    like: the name of each value, with a column of its type.
    query: builds the query from those values.
    then: builds the statement from what the query found. By default it returns those rows.
    """

    def __init__(
        self,
        like: dict[str, Column[Any]],
        query: Callable[..., Select[*tuple[Any, ...]]],
        then: Callable[[Any], Any] = select,
    ) -> None:
        self.parameters = [f"each_{name}" for name in like]
        one = {name: bindparam(f"each_{name}", type_=column.type) for name, column in like.items()}
        self.for_one = then(query(**one).subquery("found"))
        rows = _rows()
        fields = {name: _Field(rows.c.value, index, column) for index, (name, column) in enumerate(like.items())}
        found = query(**fields).correlate(rows).lateral("each")
        self.for_all = then(select(found).select_from(rows.join(found, true())).subquery("found"))


def insert_rows(table: Table, names: Sequence[str], fixed: Mapping[str, int | None] = {}) -> Insert:
    """Builds an insert of the given rows, with `fixed` values for other columns.

    SQLite accepts PostgreSQL's `ON CONFLICT`, but only after a `WHERE`.
    """
    fields = given(*(table.c[name] for name in names))
    fields |= {name: _constant(value) for name, value in fixed.items() if value is not None}
    return insert(table).from_select(list(fields), select(*fields.values()).where(true()))


def update_rows(
    table: Table, keys: Sequence[str], names: Sequence[str], fixed: Mapping[str, int | None] = {}
) -> Update:
    """Builds an update from the given rows, which have the columns `names`. Those among `keys` find each row."""
    new = given(*(table.c[name] for name in names))
    where = [table.c[key] == new.pop(key) for key in keys]
    return update(table).where(*where).values(new | {name: _constant(value) for name, value in fixed.items()})


def _constant(value: int | None) -> ColumnElement[Any]:
    return literal_column(orjson.dumps(value).decode())
