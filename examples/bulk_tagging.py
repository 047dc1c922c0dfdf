"""One call from the model tags every contact in a segment: approved once, in batches, within the CRM's rate.

python examples/bulk_tagging.py
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic import BaseModel

from toolfleet_contracts import Actor, Call
from toolfleet_workers import Batch, BatchItem, Context, Fleet, Limit


@dataclass
class Crm:
    """Stands for an API that takes 100 contacts a request and 10 requests a second for each tenant."""

    contacts: list[str] = field(default_factory=lambda: [f"c-{number}" for number in range(1000)])
    locked: set[str] = field(default_factory=lambda: {"c-7", "c-500"})
    tagged: list[tuple[str, str]] = field(default_factory=list)
    requests: int = 0

    def tag(self, pairs: list[tuple[str, str]]) -> set[str]:
        """Tag the contacts, and return those that could not be tagged."""
        self.requests += 1
        self.tagged += [pair for pair in pairs if pair[0] not in self.locked]
        return self.locked & {contact for contact, _ in pairs}


fleet = Fleet("crm")
crm_api = Limit("crm-api", rate="10/s", per="tenant")


class Tagging(BaseModel):
    contact_id: str
    tag: str


@fleet.tool(batch=Batch(size=100, wait=0.2), limits=[crm_api], resource="contact:{contact_id}")
def tag_contact(ctx: Context, items: list[BatchItem[Tagging]]) -> None:
    """Tag one contact. For a whole segment, use tag_segment."""
    refused = ctx.deps.tag([(item.args.contact_id, item.args.tag) for item in items])
    for item in items:
        if item.args.contact_id in refused:
            item.fail("CONTACT_LOCKED", "Someone is editing this contact.", "retry_later")
        else:
            item.succeed()


@fleet.bulk(tag_contact, approval=True, limits=[crm_api])
def tag_segment(ctx: Context, segment: str, tag: str) -> Iterator[list[Tagging]]:
    """Tag every contact in a segment. Not for a few named contacts."""
    for start in range(0, len(ctx.deps.contacts), 500):
        if start:
            ctx.acquire_blocking()  # each further page is one more request
        yield [Tagging(contact_id=contact, tag=tag) for contact in ctx.deps.contacts[start : start + 500]]


def main() -> None:
    crm, user = Crm(), Actor(tenant="acme", id="u-17")
    manager = Actor(tenant="acme", id="manager", roles=frozenset({"approver"}))
    with fleet.testing(deps=crm) as client:
        call = Call("tag_segment", {"segment": "newsletter", "tag": "spring"})
        handle = client.submit([call], actor=user, conversation="c-1", turn=1)
        print("The model is told:", handle.result().results[0].status)

        (waiting,) = client.approvals(manager)
        print("The approver sees:", waiting.preview)
        client.approve(waiting.ref, approver=manager)
        print("The model is told:", handle.result(until="decided").results[0].text())
        print(f"The CRM took {crm.requests} requests for {len(crm.tagged)} tags.")

        failed = client.items(waiting.ref, actor=user, status="failed")
        print("Failed:", [item.call.arguments["contact_id"] for item in failed])
        crm.locked.clear()
        retry = client.retry_failed(waiting.ref, actor=user)
        client.approve(retry.result().results[0].ref, approver=manager)
        print("The retry:", retry.result(until="decided").results[0].text())
        print(f"The CRM now has {len(crm.tagged)} tags, {len(set(crm.tagged))} of them different.")


if __name__ == "__main__":
    main()
