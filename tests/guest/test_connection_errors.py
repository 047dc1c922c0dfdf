"""Errors that real drivers raise against real databases."""

import contextlib
import sqlite3

import psycopg
import pytest
import sqlalchemy

from tests.support.servers import free_port
from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.tools.signals import lineage

DROP = "SELECT pg_terminate_backend(pg_backend_pid())"


def with_psycopg(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


def with_sqlalchemy(url, statement):
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(statement)


def with_sqlite(url, statement):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(statement)


def is_retried(execute, url, statement):
    with pytest.raises((psycopg.Error, sqlite3.Error, sqlalchemy.exc.DBAPIError)) as raised:
        execute(url, statement)
    return is_connection_error(raised.value, lineage(raised.type))


@pytest.mark.parametrize("execute", [with_psycopg, with_sqlalchemy])
def test_a_lost_or_refused_connection_counts_and_a_bad_statement_does_not(postgresql_server, execute):
    url = postgresql_server.url()
    assert is_retried(execute, url, DROP)
    assert is_retried(execute, f"postgresql://postgres@127.0.0.1:{free_port()}/postgres", "SELECT 1")
    for statement in (
        "SELEC",
        "SELECT * FROM nowhere",
        "SELECT 1 / 0",
        "SET statement_timeout = 1; SELECT pg_sleep(9)",
    ):
        assert not is_retried(execute, url, statement), statement


@pytest.mark.parametrize("execute", [with_sqlite, with_sqlalchemy])
@pytest.mark.parametrize("statement", ["SELEC", "SELECT * FROM nowhere"])
def test_sqlites_operational_errors_are_mistakes(execute, statement):
    assert not is_retried(execute, "sqlite://", statement)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("pymysql.err.OperationalError", (2013, "Lost connection to MySQL server during query"), True),
        ("MySQLdb.OperationalError", (2006, "MySQL server has gone away"), True),
        ("MySQLdb.OperationalError", (1054, "Unknown column 'a' in 'field list'"), False),
        ("pyodbc.OperationalError", ("08S01", "Communication link failure"), True),
        ("pyodbc.ProgrammingError", ("42S02", "Invalid object name"), False),
        ("psycopg2.InterfaceError", ("connection already closed",), True),
        ("psycopg2.InterfaceError", ("cursor already closed",), False),
    ],
)
def test_drivers_that_are_not_installed_are_known_by_their_codes(name, arguments, expected):
    module, _, name = name.rpartition(".")
    error = type(name, (Exception,), {"__module__": module})(*arguments)
    for each in (error, sqlalchemy.exc.OperationalError("SELECT 1", (), error)):
        assert is_connection_error(each, lineage(type(each))) == expected
