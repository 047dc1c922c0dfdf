"""Who someone is and what they may do, from the claims of their ID token. What no claim gives, they do not have."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolfleet_contracts.text import Label
from toolfleet_workers.ledger.sessions import Person
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.service.signing_in import CONSOLE_PURPOSES
from toolfleet_workers.settings import Settings

#: It means every tenant only in `oidc_tenants_map`. A provider's users may be able to name a group of their own.
_EVERY_TENANT = "*"
_LABEL = TypeAdapter[str](Label)


def person_of(claims: Mapping[str, Any], settings: Settings) -> Person:
    """Raises `Forbidden`, naming the claim, unless they give an id, a purpose and a tenant."""
    id = _claim(claims, settings.oidc_id_claim)
    if not _is_label(id := str(id) if type(id) is int else id):
        raise _lacks("id", settings.oidc_id_claim)
    if settings.oidc_id_claim == "email" and claims.get("email_verified") not in (True, "true"):
        raise Forbidden("Your identity provider has not verified your email address, so it cannot be your id here.")
    purposes = _values(claims, settings.oidc_purposes_claim, settings.oidc_purposes_map) & CONSOLE_PURPOSES
    if not purposes:
        raise _lacks("right to view, approve or operate", settings.oidc_purposes_claim)
    if not (tenants := _values(claims, settings.oidc_tenants_claim, settings.oidc_tenants_map)):
        raise _lacks("tenant", settings.oidc_tenants_claim)
    has_all = settings.oidc_tenants_map is not None and _EVERY_TENANT in tenants
    roles = _values(claims, settings.oidc_roles_claim, settings.oidc_roles_map)
    return Person(id, sorted(purposes), None if has_all else sorted(tenants), sorted(roles))


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A name that is no claim's own is a path with dots, such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for part in name.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return found


def _values(claims: Mapping[str, Any], name: str, meanings: Mapping[str, Any] | None) -> set[str]:
    claim = _claim(claims, name)
    given = {value for value in (claim if isinstance(claim, list) else [claim]) if _is_label(value)}
    return given if meanings is None else {meaning for value in given for meaning in meanings.get(value, ())}


def _is_label(value: Any) -> bool:
    try:
        _LABEL.validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


def _lacks(what: str, claim: str) -> Forbidden:
    return Forbidden(
        f"Your identity provider knows you, but gives you no {what} here. "
        f'Ask whoever runs this fleet to check the claim "{claim}".'
    )
