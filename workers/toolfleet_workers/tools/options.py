"""A tool's options. `docs/tools.md` explains each."""

from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, field_validator, model_validator

from toolfleet_contracts import Effect
from toolfleet_contracts.text import Label, Slug
from toolfleet_workers.tools.batch import Batch
from toolfleet_workers.tools.budget import Budget
from toolfleet_workers.tools.limit import Limit

MOST_APPROVALS = 20

Exceptions = type[BaseException] | Sequence[type[BaseException]]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Roles = Annotated[frozenset[Label], Field(min_length=1)]


class ToolOptions(TypedDict, total=False):
    effect: Literal["read", "idempotent", "write"] | Effect
    roles: Collection[str] | None
    key: str | Callable[..., object] | None
    key_ttl: float
    repeatable: bool
    resource: str | Callable[..., object] | None
    limits: Sequence[Limit | Budget]
    timeout: float
    retries: int
    retry_on: Exceptions
    fail_on: Exceptions
    lands_within: float | None
    approval: bool | Callable[..., Any]
    approvals_needed: int | Callable[..., Any]
    confirm: bool | Callable[..., Any]
    editable: bool | Collection[str]
    approvers: Collection[str] | None
    approval_ttl: float
    destructive: bool
    secret: Collection[str]
    queue: str
    batch: Batch | None
    isolation: Literal["process"] | None
    memory_mb: int
    env: Collection[str]
    database: Any
    tags: Collection[str]
    cache: float | None
    retention_days: float | None


class Options(BaseModel):
    """A tool's options after validation, with their defaults filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    effect: Effect = Effect.WRITE
    roles: Roles | None = None
    key: str | Callable[..., object] | None = None
    key_ttl: Seconds = 24 * 3600
    repeatable: bool = False
    resource: str | Callable[..., object] | None = None
    limits: tuple[InstanceOf[Limit], ...] = ()
    #: Those that were given among the limits.
    budgets: tuple[InstanceOf[Budget], ...] = ()
    timeout: Seconds = 30
    retries: int = Field(default=5, ge=0)
    retry_on: tuple[type[BaseException], ...] = ()
    fail_on: tuple[type[BaseException], ...] = ()
    lands_within: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    approval: Annotated[bool, Field(strict=True)] | Callable[..., Any] = False
    approvals_needed: Annotated[int, Field(strict=True, ge=1, le=MOST_APPROVALS)] | Callable[..., Any] = 1
    confirm: Annotated[bool, Field(strict=True)] | Callable[..., Any] = False
    editable: Annotated[bool, Field(strict=True)] | frozenset[str] = False
    approvers: Roles | None = None
    approval_ttl: Seconds = 24 * 3600
    destructive: bool = False
    secret: frozenset[str] = frozenset()
    queue: Slug = "default"
    batch: InstanceOf[Batch] | None = None
    isolation: Literal["process"] | None = None
    memory_mb: int = Field(default=1024, ge=128)
    env: frozenset[str] = frozenset()
    database: Any = Field(default=None, repr=False)
    tags: frozenset[Label] = frozenset()
    cache: Annotated[float, Field(gt=0, le=7 * 86400, strict=True)] | None = None
    retention_days: Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] | None = None

    @field_validator("retry_on", "fail_on", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return (value,) if isinstance(value, type) else value

    @model_validator(mode="before")
    @classmethod
    def _repeatable_by_receipt(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A receipt makes it safe to enter a write again, which is what `idempotent` means."""
        is_write = given.get("database") is not None and given.get("effect", Effect.WRITE) == Effect.WRITE
        return given | {"effect": Effect.IDEMPOTENT} if is_write else given

    @model_validator(mode="before")
    @classmethod
    def _budgets_apart(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "budgets" in given:
            raise ValueError("a budget goes in limits=")
        if not isinstance(named := given.get("limits"), list | tuple | set | frozenset):
            return given
        budgets = [each for each in named if isinstance(each, Budget)]
        return given | {"limits": [each for each in named if each not in budgets], "budgets": budgets}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.effect is Effect.READ and (self.key or self.destructive):
            raise ValueError("a read has no key and is not destructive")
        if self.cache and self.effect is not Effect.READ:
            raise ValueError("only a read can have a cache")
        if self.repeatable and self.key:
            raise ValueError("a key says that a repeat is the same action, so it cannot be repeatable too")
        has_approvers = self.destructive or self.approval or any(budget.asks_approval for budget in self.budgets)
        for name, default in (("approvers", None), ("approvals_needed", 1), ("editable", False)):
            if getattr(self, name) != default and not has_approvers:
                raise ValueError(f"{name}= needs approval= or destructive=True")
        if self.isolation and self.batch:
            raise ValueError("a batch handler cannot be isolated")
        if self.database is not None and (self.batch or self.isolation or self.lands_within is not None):
            raise ValueError("a tool with a database takes neither batch, isolation nor lands_within")
        if not self.isolation and {"memory_mb", "env"} & self.model_fields_set:
            raise ValueError('memory_mb= and env= need isolation="process"')
        if len({limit.name for limit in self.counts}) < len(self.counts):
            raise ValueError("it names a limit twice")
        return self

    @property
    def may_need_approval(self) -> bool:
        """Whether a person may be asked at admission: an approver, or the call's own actor."""
        return self.destructive or self.approval is not False or self.confirm is not False

    @property
    def counts(self) -> tuple[Limit | Budget, ...]:
        return *self.limits, *self.budgets
