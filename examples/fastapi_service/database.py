"""The service's own database. Nothing here knows of toolfleet."""

import os
from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends
from sqlalchemy import ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///billing.db"))


class Base(DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id: Mapped[str] = mapped_column(primary_key=True)
    token: Mapped[str] = mapped_column(unique=True)
    verified: Mapped[bool]
    credit_cents: Mapped[int]


class Invoice(Base):
    __tablename__ = "invoices"
    number: Mapped[str] = mapped_column(primary_key=True)
    customer_id: Mapped[str] = mapped_column(ForeignKey("customers.id"))
    cents: Mapped[int]
    paid: Mapped[bool] = mapped_column(default=False)


def get_session() -> Iterator[Session]:
    with Session(engine) as session:
        yield session


Db = Annotated[Session, Depends(get_session)]


def create_sample_data() -> None:
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        if not session.get(Customer, "ada"):
            session.add(Customer(id="ada", token="ada-token", verified=True, credit_cents=5000))
            session.add(Customer(id="bob", token="bob-token", verified=False, credit_cents=0))
            session.flush()
            for number, customer, cents in (("I-1", "ada", 3990), ("I-2", "ada", 2500), ("I-3", "bob", 900)):
                session.add(Invoice(number=number, customer_id=customer, cents=cents))
