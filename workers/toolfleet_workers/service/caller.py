"""Who is asking, and what they may see and do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from toolfleet_contracts import Actor, InvalidRequest
from toolfleet_workers.ledger.tokens import Purpose, Token
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.registry import Registry


@dataclass(frozen=True, slots=True)
class Caller:
    """Whatever a caller may not see looks as if it did not exist."""

    id: str
    roles: frozenset[str]
    purposes: frozenset[str]
    #: The tenants whose calls it may see, or None for all.
    tenants: Sequence[str] | None
    #: Whether it may look up and cancel only its own turns. It may still decide on the calls of others.
    own_turns_only: bool = False
    #: The roles that it may claim for actors, or None for any.
    actor_roles: Collection[str] | None = None

    @classmethod
    def of_actor(cls, actor: Actor) -> "Caller":
        """An actor whom a producer names in a request on the broker."""
        return cls(actor.id, actor.roles, frozenset(Purpose), [actor.tenant], own_turns_only=True)

    @classmethod
    def of_token(cls, token: Token) -> "Caller":
        """The holder of a token for the API or the console."""
        return cls(
            token.holder,
            frozenset(token.roles),
            frozenset({token.purpose}),
            token.tenants,
            actor_roles=token.actor_roles,
        )

    @classmethod
    def operator(cls, person: str | None = None, roles: Collection[str] = ()) -> "Caller":
        """Someone at the command line, who has the ledger's own credentials. To decide, they must give their id."""
        return cls(person or "", frozenset(roles), frozenset({Purpose.APPROVE if person else Purpose.VIEW}), None)

    @classmethod
    def operating(cls, person: str) -> "Caller":
        """Someone at the command line who uses the fleet's controls, or erases or exports data."""
        return cls(person, frozenset(), frozenset({Purpose.OPERATE, Purpose.PRIVACY}), None)

    def require(self, *purposes: Purpose) -> None:
        if self.purposes.isdisjoint(purposes):
            raise Forbidden(f"This takes a token to {' or '.join(purposes)}; this one is to {min(self.purposes)}.")

    def require_to_act_for(self, actor: Actor) -> None:
        """Raises `Forbidden` unless the caller may list tools and submit turns for this actor."""
        self.require(Purpose.SUBMIT)
        self.require_tenant(actor.tenant)
        self.require_to_claim(actor.roles)

    def require_to_claim(self, roles: Collection[str]) -> None:
        if self.actor_roles is not None:
            _require_within(roles, self.actor_roles)

    def require_to_decide_as(self, approver: Actor) -> None:
        """Raises `Forbidden` unless this is the caller, with none but their own roles."""
        self.require(Purpose.APPROVE)
        self.require_tenant(approver.tenant)
        if approver.id != self.id:
            raise Forbidden(f"This token decides only as {self.id!r}, not as {approver.id!r}.")
        _require_within(approver.roles, self.roles)

    def require_scope(self, tenant: str | None, within_tenant: str | None) -> None:
        """No tenant means all of them. `within_tenant` is an actor or a conversation that narrows the scope."""
        if within_tenant and not tenant:
            raise InvalidRequest("An actor or a conversation belongs to a tenant, so name that too.")
        if not (self.covers(tenant) if tenant else self.tenants is None):
            raise Forbidden("This token is only for some tenants, and this concerns others.")

    def require_tenant(self, tenant: str) -> None:
        if not self.covers(tenant):
            raise Forbidden(f"This token is not for the tenant {tenant!r}.")

    def covers(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants

    def sees(self, turn: TurnRecord) -> bool:
        return self.covers(turn.tenant) and (not self.own_turns_only or turn.actor_id == self.id)

    def as_person_of(self, turn: TurnRecord) -> Actor:
        return Actor(tenant=turn.tenant, id=self.id, roles=self.roles)

    def objection(self, registry: Registry, turn: TurnRecord, call: CallRecord) -> str | None:
        """Returns why the caller may not approve, deny or resolve this call, or None if they may."""
        if Purpose.APPROVE not in self.purposes:
            return "Your token is not for deciding."
        return approval.objection(self.as_person_of(turn), turn, call, registry.options_of(call.tool))


def _require_within(claimed: Collection[str], allowed: Collection[str]) -> None:
    if beyond := set(claimed).difference(allowed):
        raise Forbidden(f"This token may not claim the role {min(beyond)!r}.")
