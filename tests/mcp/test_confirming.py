"""A call that awaits its actor, served to hosts that can ask their user and to those that cannot."""

import asyncio

import mcp
import pytest
from mcp import types
from mcp.client.oauth import BearerAuth
from pydantic import SecretStr

from tests.mcp.hosts import ended, start, task_host
from tests.server.site import Site
from tests.support.turns import BOSS, COLLEAGUE, USER
from toolfleet_workers.mcp.serving import server_for

both_versions = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
YES = {"confirm": types.ElicitResult(action="accept")}


class User:
    """Gives these answers, one to each question."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        if (answer := self.answers.pop(0)) == "error":
            return types.ErrorData(code=types.INTERNAL_ERROR, message="No screen.")
        return types.ElicitResult(action=answer)


@pytest.fixture
def paid(fleet):
    paid = []

    @fleet.tool(confirm=True, approval=lambda args: args.amount > 100, editable=True)
    def pay(amount: int, note: str = "", pin: SecretStr | None = None):
        """Pay."""
        paid.append(amount)
        return {"paid": amount}

    pay.preview(lambda ctx, args: f"Pay {args.amount}. {args.note}")
    return paid


@pytest.fixture
async def client(fleet, paid):
    async with fleet.testing() as client:
        yield client


def status(answer):
    return answer.meta["toolfleet/status"]


@both_versions
async def test_the_user_sees_what_would_run_and_says_yes_or_no(client, paid, mode):
    user = User("accept", "decline")
    async with mcp.Client(server_for(client, USER), mode=mode, elicitation_callback=user) as host:
        done = await host.call_tool("pay", {"amount": 5, "note": "a\u202eb", "pin": "9731"})
        declined = await host.call_tool("pay", {"amount": 6})
    assert (done.structured_content, status(declined), paid) == ({"paid": 5}, "rejected", [5])
    assert user.asked[0].splitlines() == [
        "Run pay?",
        'Arguments: {"amount":5,"note":"a<U+202E>b","pin":"**********"}',
        "Pay 5. a<U+202E>b",
    ]


@pytest.mark.parametrize(("mode", "first"), [("legacy", "cancel"), ("legacy", "error"), ("2026-07-28", "cancel")])
async def test_no_answer_is_no_yes_and_the_same_call_asks_again(client, paid, mode, first):
    server = server_for(client, USER, approval_wait=600)
    async with task_host(server, mode=mode, elicitation_callback=User(first, "accept")) as host:
        waiting = await host.call_tool("pay", {"amount": 5})
        assert ("CONFIRMATION_PENDING" in waiting.content[0].text, paid) == (True, [])
        assert (status(await host.call_tool("pay", {"amount": 5})), paid) == ("succeeded", [5])


@both_versions
async def test_a_confirmation_is_no_approval(client, paid, mode):
    async with mcp.Client(server_for(client, USER), mode=mode, elicitation_callback=(user := User("accept"))) as host:
        for _ in range(2):
            assert "APPROVAL_PENDING" in (await host.call_tool("pay", {"amount": 500})).content[0].text
    assert (len(await client.approvals(BOSS)), len(user.asked), paid) == (1, 1, [])


async def test_a_host_that_cannot_ask_is_told_that_the_call_waits(client, paid):
    for amount, mode in enumerate(["legacy", "2026-07-28"]):
        async with mcp.Client(server_for(client, USER), mode=mode) as host:
            assert "CONFIRMATION_PENDING" in (await host.call_tool("pay", {"amount": amount})).content[0].text
    async with task_host(server_for(client, USER)) as host:
        task = await start(host, "pay", amount=7)
        assert ("confirmation" in task["statusMessage"], paid) == (True, [])
        await client.confirm(task["taskId"], actor=USER)
        assert ((await ended(host, task["taskId"]))["status"], paid) == ("completed", [7])


async def test_an_answer_holds_only_for_the_call_and_the_version_that_were_shown(client, paid):
    async def send(state=None, answers=None, actor=USER, tool="pay", **options):
        async with mcp.Client(server_for(client, actor, **options), elicitation_callback=User()) as host:
            try:
                return await host.session.call_tool(
                    tool, {"amount": 500}, request_state=state, input_responses=answers, allow_input_required=True
                )
            except mcp.MCPError as error:
                return error.message

    state = (await send()).request_state
    ref = state.split()[0]
    for wrong in [{"actor": COLLEAGUE}, {"conversation": "other"}, {"tool": "wipe"}, {"state": "x"}, {"state": ref}]:
        assert "requestState is not" in await send(**{"state": state, "answers": YES} | wrong)
    assert "CONFIRMATION_PENDING" in (await send(state)).content[0].text
    assert "APPROVAL_PENDING" in (await send(state, YES)).content[0].text
    await client.approve(ref, approver=BOSS, arguments={"amount": 900})
    assert ("CONFIRMATION_PENDING" in (await send(state, YES)).content[0].text, paid) == (True, [])


async def test_a_host_that_gives_up_while_its_user_is_asked_cancels_the_call(client, paid):
    asked = asyncio.Event()

    async def never(context, params):
        asked.set()
        await asyncio.Event().wait()

    submit, handles = client.submit, []

    async def noting(*arguments, **options):
        handles.append(await submit(*arguments, **options))
        return handles[-1]

    client.submit = noting
    async with mcp.Client(server_for(client, USER), mode="legacy", elicitation_callback=never) as host:
        request = asyncio.create_task(host.call_tool("pay", {"amount": 5}))
        await asyncio.wait_for(asked.wait(), 30)
        request.cancel()
        assert (await handles[0].result(30, until="decided")).results[0].status == "cancelled"


async def test_over_http_only_the_newer_version_can_ask(fleet, paid, tmp_path):
    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        auth, statuses = BearerAuth(site.issue("u-1", "mcp", ["acme"])), []
        for amount, mode in enumerate(["legacy", "2026-07-28"]):
            async with mcp.Client(f"{site.url}/mcp", auth=auth, mode=mode, elicitation_callback=User("accept")) as host:
                statuses.append(status(await host.call_tool("pay", {"amount": amount})))
    assert (statuses, paid) == (["pending_approval", "succeeded"], [1])
