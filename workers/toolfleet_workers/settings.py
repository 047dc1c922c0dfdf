"""A worker's settings: keyword arguments first, then `TOOLFLEET_*` variables."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator
from pydantic_settings import PydanticBaseSettingsSource

from toolfleet_contracts.input_limits import MIB
from toolfleet_contracts.text import Label, Slug
from toolfleet_producers.broker.redis_urls import is_redis_url
from toolfleet_producers.settings import ClientSettings


class Settings(ClientSettings):
    database_url: str | None = Field(default=None, repr=False)
    #: The Redis server that counts rate limits. By default it is the broker, if that is Redis.
    redis_url: str | None = Field(default=None, repr=False)

    #: Tells this team's releases from other teams', where the application's name and its tools do not.
    team: Slug | None = None
    #: How many handlers one worker runs at once.
    concurrency: PositiveInt = 100
    #: How many more it may run of async tools that keep up. By default 2,000, or none if `concurrency` is given.
    extra_concurrency: NonNegativeInt | None = None
    #: How many turns each of these tenants gets for every one that another tenant does.
    tenant_weights: dict[str, Annotated[int, Field(ge=1, le=100)]] = Field(default_factory=dict)
    lease_seconds: float = Field(default=15, ge=0.5, le=3600)
    #: How long a stopping worker waits for its calls. By default, until their timeouts have passed.
    grace_seconds: float | None = Field(default=None, ge=0)
    #: How long the supervisor waits between SIGTERM and SIGKILL: one number, or one for each queue.
    kill_after_seconds: PositiveFloat | dict[str, PositiveFloat] | None = None
    hook_timeout_seconds: PositiveFloat = 10
    #: The first pause before a retry. It doubles each time, up to a minute.
    backoff_seconds: PositiveFloat = 0.5
    #: How long a duplicate waits for its original before it reports `unknown`.
    duplicate_wait_seconds: PositiveFloat = 120
    #: How many times the same call may fail in a conversation before the model is told to stop sending it.
    max_repeated_failures: PositiveInt = 3
    #: Take approvals, denials, edits and resolutions only from the console, the command line and `toolfleet serve`.
    refuse_broker_approvals: bool = False
    retention_days: PositiveFloat = 30
    #: After this long a closed turn is deleted but for its identity. By default its audit trail is kept for ever.
    audit_days: PositiveFloat | None = None

    max_bulk_items: PositiveInt = 100_000
    max_shown_bytes: int = Field(default=64 * 1024, ge=256)
    max_output_bytes: int = Field(default=8 * MIB, ge=256)

    #: Exception messages often quote arguments, so logs leave them out unless this is set.
    log_exception_text: bool = False
    log_format: Literal["text", "json"] = "text"

    #: The port on which a worker serves /livez, /readyz and /metrics. By default none is opened; 0 picks a free one.
    http_port: int | None = Field(default=None, ge=0, le=65535)
    http_host: str = "127.0.0.1"
    #: /livez fails once one of the worker's loops has been stalled this much longer than its work could take.
    stuck_seconds: PositiveFloat = 60
    #: Send an event for each change to a call even while no Flower is asking for them.
    task_events: bool = False

    #: The default is SENTRY_DSN. An application's own `sentry_sdk.init` takes precedence over both.
    sentry_dsn: str | None = Field(default=None, repr=False)
    sentry_traces_sample_rate: float = Field(default=0, ge=0, le=1)
    #: Whether exception messages, which often quote arguments, are sent to Sentry.
    sentry_exception_text: bool = False

    #: Sign-in to the console by OpenID Connect. The console's URL is the one that browsers use.
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: str | None = Field(default=None, repr=False)
    oidc_console_url: str | None = None
    oidc_scopes: str = "openid profile email"
    #: What the provider takes away from someone holds here only once their session has ended.
    oidc_session_seconds: int = Field(default=3600, ge=60, le=86400)
    oidc_id_claim: str = "sub"
    #: A claim's values are taken as they are, unless it has a map. Then only the values in the map give anything.
    oidc_purposes_claim: str = "toolfleet_purposes"
    oidc_purposes_map: dict[str, list[Literal["view", "approve", "operate"]]] | None = None
    oidc_tenants_claim: str = "toolfleet_tenants"
    oidc_tenants_map: dict[str, list[Label]] | None = None
    oidc_roles_claim: str = "toolfleet_roles"
    oidc_roles_map: dict[str, list[Label]] | None = None

    @field_validator("audit_days")
    @classmethod
    def _not_before_retention(cls, days: float | None, info: ValidationInfo) -> float | None:
        if days and days < info.data.get("retention_days", 0):
            raise ValueError(f"it may not be less than retention_days, which is {info.data['retention_days']:g}")
        return days

    @property
    def extra_slots(self) -> int:
        if self.extra_concurrency is None:
            return 0 if "concurrency" in self.model_fields_set else 2000
        return self.extra_concurrency

    def kill_after(self, queue: str) -> float | None:
        given = self.kill_after_seconds
        return given.get(queue) if isinstance(given, dict) else given

    @property
    def rate_store_url(self) -> str | None:
        return self.redis_url or (self.broker_url if is_redis_url(self.broker_url) else None)


class TestSettings(Settings):
    """The settings of `fleet.testing()`, which ignore the environment and retry quickly."""

    backoff_seconds: PositiveFloat = 0.01
    grace_seconds: float | None = Field(default=5, ge=0)
    log_exception_text: bool = True

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: Any, init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)
