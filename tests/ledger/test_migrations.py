import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, literal, select, text

from tests.support.processes import toolfleet
from toolfleet_workers.ledger import migrations, schema
from toolfleet_workers.ledger.database import Database


@pytest.fixture(params=["sqlite", "postgresql"])
def new_url(request, tmp_path):
    """Provide a function that returns the URL of a new, empty database."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql_server").new_database
    return lambda: f"sqlite:///{tmp_path}/{len(list(tmp_path.iterdir()))}.db"


def described(tx):
    inspector = inspect(tx.connection)
    if inspector.dialect.name == "sqlite":  # SQLAlchemy cannot reflect its indexes on expressions
        listed = "SELECT tbl_name, sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
        indexes = sorted((table, " ".join(sql.split())) for table, sql in tx.run(text(listed)))
        inspector.get_indexes = lambda name: [{"sql": sql, "dialect_options": {}} for of, sql in indexes if of == name]
    return {
        table: (
            [(c["name"], repr(c["type"]), c["nullable"], c["default"]) for c in inspector.get_columns(table)],
            inspector.get_pk_constraint(table),
            inspector.get_foreign_keys(table),
            inspector.get_unique_constraints(table),
            inspector.get_check_constraints(table),
            [
                index | {"dialect_options": [*map(str, index["dialect_options"].values())]}
                for index in inspector.get_indexes(table)
            ],
        )
        for table in inspector.get_table_names()
        if table != migrations.VERSION_TABLE
    }


def run_every_migration(database):
    with database.transaction() as tx:
        command.upgrade(migrations.alembic_config(tx), "head")


@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection of expression-based index")
def test_the_migrated_schema_is_the_declared_one(new_url):
    with contextlib.closing(Database(new_url())) as migrated, contextlib.closing(Database(new_url())) as declared:
        run_every_migration(migrated)
        with migrated.direct() as one, declared.direct() as other:
            schema.metadata.create_all(other.connection)
            assert described(one) == described(other)
            script = ScriptDirectory.from_config(migrations.alembic_config(one))
    assert [revision.revision for revision in script.walk_revisions()][::-1] == list(migrations.REVISIONS)


@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection of expression-based index")
def test_a_new_sqlite_ledger_has_the_tables_and_rows_that_the_migrations_make(tmp_path):
    def contents(name, make):
        with contextlib.closing(Database(f"sqlite:///{tmp_path}/{name}")) as database:
            make(database)
            assert migrations.migrate(database) == (migrations.REVISIONS[-1],) * 2
            with database.direct() as tx:
                tables = tx.run(text("SELECT name, sql LIKE '%AUTOINCREMENT%' FROM sqlite_master WHERE sql > ''")).all()
                rows = {name: tx.run(table.select()).all() for name, table in schema.metadata.tables.items()}
                keys = dict(rows.pop("toolfleet_secrets"))
                return (described(tx), sorted(tables), rows, {name: len(key) for name, key in keys.items()}), keys

    (migrated, _), (made, keys) = contents("migrated", run_every_migration), contents("made", migrations.migrate)
    assert made == migrated
    assert set(keys.values()).isdisjoint(contents("another", migrations.migrate)[1].values())


def test_a_second_ledger_compiles_no_statement_again(new_url):
    compiled = []
    for _ in range(2):
        with contextlib.closing(Database(new_url())) as database, database.direct() as tx:
            result = tx.run(select(literal(len(compiled))))
            assert result.scalar() == len(compiled)
            compiled.append(result.context.compiled)
    assert compiled[0] is compiled[1]


def test_migrations_that_start_together_take_turns(new_url):
    url = new_url()
    with ThreadPoolExecutor(3) as threads:
        runs = list(threads.map(lambda _: toolfleet("migrate", TOOLFLEET_DATABASE_URL=url), range(3)))
    assert [run.stderr for run in runs] == [""] * 3
    assert sum("is now at" in run.stdout for run in runs) == 1


def test_a_worker_refuses_a_schema_that_it_does_not_know(new_url, deploy):
    fleet = deploy("tests.apps.counter:fleet", database_url=new_url())
    refused = fleet.cli("worker")
    assert (refused.returncode, "Run `toolfleet migrate`" in refused.stderr) == (2, True)
    fleet.cli("migrate")
    with contextlib.closing(Database(fleet.database_url)) as database, database.direct() as tx:
        tx.run(text(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'"))
    for name in ("worker", "migrate"):
        refused = fleet.cli(name)
        assert (refused.returncode, "schema 9999" in refused.stderr) == (2, True)
