"""A producer's settings: keyword arguments first, then `TOOLFLEET_*` variables."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from toolfleet_contracts import ConfigurationError
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_producers.encryption import Keyring, keyring_of


class ClientSettings(BaseSettings, InputLimits):
    model_config = SettingsConfigDict(env_prefix="TOOLFLEET_", env_ignore_empty=True, hide_input_in_errors=True)

    broker_url: str | None = Field(default=None, repr=False)
    #: How long to keep trying while no worker answers, before `FleetUnavailable`.
    patience_seconds: PositiveFloat = 30
    encryption_keys: SecretStr | None = None

    @property
    def keyring(self) -> Keyring | None:
        try:
            return keyring_of(self.encryption_keys.get_secret_value()) if self.encryption_keys else None
        except ConfigurationError as error:
            message = str(error)
        raise ConfigurationError(message)  # a new one, since Sentry would report the keys in the other's frames

    @classmethod
    def load(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            faults = "; ".join(
                f"{fault['loc'][0]} (TOOLFLEET_{str(fault['loc'][0]).upper()}): {fault['msg']}"
                for fault in error.errors()
            )
            raise ConfigurationError(f"Bad setting: {faults}.") from None
