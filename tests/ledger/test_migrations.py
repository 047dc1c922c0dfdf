import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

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
            [(c["name"], repr(c["type"]), c["nullable"]) for c in inspector.get_columns(table)],
            inspector.get_pk_constraint(table),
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


@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection of expression-based index")
def test_the_migrated_schema_is_the_declared_one(new_url):
    with contextlib.closing(Database(new_url())) as migrated, contextlib.closing(Database(new_url())) as declared:
        assert migrations.migrate(migrated) == (None, migrations.REVISIONS[-1])
        with migrated.direct() as one, declared.direct() as other:
            schema.metadata.create_all(other.connection)
            assert described(one) == described(other)
            script = ScriptDirectory.from_config(migrations.alembic_config(one))
    assert [revision.revision for revision in script.walk_revisions()][::-1] == list(migrations.REVISIONS)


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
    for command in ("worker", "migrate"):
        refused = fleet.cli(command)
        assert (refused.returncode, "schema 9999" in refused.stderr) == (2, True)
