"""A transactional tool's dependencies cannot give it a session that is outside its transaction."""

from types import SimpleNamespace
from typing import Annotated

import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.support.turns import call, one
from toolfleet_workers import Depends


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def engine(tmp_path):
    return create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=NullPool)


def test_a_declared_session_is_refused_at_registration_with_what_to_write(fleet, engine):
    def get_session():
        yield Session(engine)

    Db = Annotated[Session, Depends(get_session)]

    class Accounts:
        def __init__(self, db: Db): ...

    def direct(db: Db): ...
    def nested(db: Session, accounts: Annotated[Accounts, Depends()]): ...

    for handler in (direct, nested):
        with pytest.raises(ValueError, match=r"get_session works outside .* a plain `db: Session`, with no Depends"):
            fleet.tool(description="Pay.", database=engine)(handler)


@pytest.mark.parametrize("made", ["session", "connection", "held", "async", "elsewhere"])
def test_a_session_that_no_annotation_shows_fails_the_call_before_its_handler(start, fleet, engine, caplog, made):
    def provider():
        with engine.connect() as connection:
            yield {
                "session": Session(engine),
                "connection": connection,
                "held": SimpleNamespace(db=Session(connection)),
                "async": AsyncSession(create_async_engine(engine.url.set(drivername="sqlite+aiosqlite"))),
                "elsewhere": SimpleNamespace(db=Session(create_engine("sqlite://"))),
            }[made]

    entered = []

    @fleet.tool(database=engine)
    def pay(db: Session, other=Depends(provider)):
        """Pay."""
        entered.append(1)

    result = one(start(), call("pay"))
    seen = (result.status, entered, "a plain `db: Session`" in caplog.text)
    assert seen == (("succeeded", [1], False) if made == "elsewhere" else ("failed", [], True))
