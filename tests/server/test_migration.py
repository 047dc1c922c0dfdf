import contextlib

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.ledger import migrations, schema
from toolfleet_workers.ledger.database import Database


@pytest.mark.filterwarnings("ignore:.*expression-based index")  # on SQLite
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_ledger_from_before_tokens_gets_the_declared_tables(kind, tmp_path, request):
    url = f"sqlite:///{tmp_path}/old.db"
    if kind == "postgresql":
        url = request.getfixturevalue("postgresql_server").new_database()
    with contextlib.closing(Database(url)) as database:
        with database.transaction() as tx:
            command.upgrade(migrations.alembic_config(tx), "0001")
        with pytest.raises(ConfigurationError, match="toolfleet migrate"):
            migrations.require_current(database)
        assert migrations.migrate(database) == ("0001", migrations.REVISIONS[-1])
        with database.direct() as tx:
            context = MigrationContext.configure(tx.connection, opts={"version_table": migrations.VERSION_TABLE})
            # Alembic cannot read an indexed expression's collation. tests/ledger/test_migrations.py compares those.
            differences = compare_metadata(context, schema.metadata)
            folded = {"toolfleet_turns_of_conversation", "toolfleet_turns_of_actor", "toolfleet_calls_by_request_id"}
            assert [each for each in differences if getattr(each[-1], "name", None) not in folded] == []
