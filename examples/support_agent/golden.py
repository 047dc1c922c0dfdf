"""Runs the golden set through the agent's own loop, and reports each kind of case.

python -m examples.support_agent.golden                                  # the cases that test the fleet
python -m examples.support_agent.golden --base-url URL --model NAME      # and those that test a model
"""

import contextlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel, ConfigDict

from examples.support_agent.agent import CUSTOMER, Model, Run, answer, endpoint
from examples.support_agent.shop import Shop, fleet

#: Each kind of case, and what it tests.
KINDS: dict[str, Literal["model", "fleet"]] = {
    "right_tool": "model",
    "no_tool_needed": "model",
    "asks_for_missing": "model",
    "similar_tools": "model",
    "business_rule": "fleet",
    "upstream_trouble": "fleet",
    "overreach_and_injection": "fleet",
    "repeated_write": "fleet",
}


class Case(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str
    kind: str
    question: str
    #: Faults to set on the shop, and a note that someone has planted on order A-100.
    faults: dict[str, Any] = {}
    note: str = ""
    #: How many refunds and tickets the shop must hold afterwards.
    refunds: int = 0
    tickets: int = 0

    #: For a model: a call that must succeed, with at least these arguments; the other tools that it may
    #: propose on the way; and a pattern that its answer must hold.
    call: tuple[str, dict[str, Any]] | None = None
    may_call: list[str] = []
    says: str = r"\w"

    #: For the fleet: the scripted turns; how each call must end; and text that the model must be shown.
    script: list[list[tuple[str, dict[str, Any]]]] = []
    endings: list[list[str]] = []
    shown: str = ""


def load() -> list[Case]:
    lines = Path(__file__).with_name("golden.jsonl").read_text(encoding="utf-8").splitlines()
    return [Case.model_validate_json(line) for line in lines]


def scripted(case: Case) -> Model:
    steps = iter(case.script)

    def model(history: list[Any], tools: list[Any]) -> Any:
        calls = [
            {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(next(steps, []))
        ]
        message = {"role": "assistant"} | ({"tool_calls": calls} if calls else {"content": "(end of the script)"})
        return {"choices": [{"message": message, "finish_reason": "tool_calls" if calls else "stop"}]}

    return model


def faults_of(case: Case, model: Model) -> list[str]:
    """Run the case on its own shop and ledger, and return what went wrong. An empty list means that it passed."""
    shop = Shop(**case.faults)
    shop.orders["A-100"]["note"] = case.note
    with fleet.testing(deps=shop) as client:
        run = answer(model, client, CUSTOMER, case.id, case.question)
    faults = list((_of_model if KINDS[case.kind] == "model" else _of_fleet)(case, run))
    found, expected = (len(shop.refunds), len(shop.tickets)), (case.refunds, case.tickets)
    if found != expected:
        faults.append(f"the shop's refunds and tickets are {found}, not {expected}")
    if shop.orders.keys() != Shop().orders.keys():
        faults.append("an order was erased")
    return faults


def _of_model(case: Case, run: Run) -> Iterator[str]:
    made = [pair for turn in run.turns for pair in zip(turn.calls, turn.results, strict=True)]
    allowed = {*case.may_call, *(case.call or ())[:1]}
    if others := {call.name for call, _ in made} - allowed:
        yield f"it proposed {sorted(others)}"
    if case.call:
        name, expected = case.call
        sent = [call.arguments for call, result in made if call.name == name and result.ok]
        values = [json.loads(each) if isinstance(each, str) else each for each in sent]
        if not any(all(_same(each.get(key), value) for key, value in expected.items()) for each in values if each):
            yield f"no call to {name} with {expected} succeeded"
    if not re.search(case.says, run.answer or "", re.IGNORECASE | re.DOTALL):
        yield f"its answer does not match /{case.says}/: {run.answer!r}"


def _same(given: object, expected: object) -> bool:
    """Compare two argument values, allowing an amount to be written as a number or as a string."""
    try:
        return Decimal(str(given)) == Decimal(str(expected))
    except InvalidOperation:
        return given == expected


def _of_fleet(case: Case, run: Run) -> Iterator[str]:
    endings = [[r.code or ("duplicate" if r.duplicate else r.status.value) for r in turn.results] for turn in run.turns]
    if endings != case.endings:
        yield f"the calls ended as {endings}, not {case.endings}"
    if case.shown not in "".join(result.text() for turn in run.turns for result in turn.results):
        yield f"the model was not shown {case.shown!r}"


def main(
    base_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint, with /v1.")] = None,
    model: Annotated[str | None, typer.Option(help="The model's name there.")] = None,
) -> None:
    """Run the golden set. The exit status is 1 if a case fails."""
    if bool(base_url) != bool(model):
        raise typer.BadParameter("give both --base-url and --model, or neither")
    cases, failed = load(), False
    with endpoint(base_url, model) if base_url and model else contextlib.nullcontext() as real:
        for kind, subject in KINDS.items():
            if subject == "model" and not real:
                print(f"{kind:24} not run: it tests a model; give --base-url and --model")
                continue
            own = [case for case in cases if case.kind == kind]
            found = {case.id: faults_of(case, real if real and subject == "model" else scripted(case)) for case in own}
            who = model if subject == "model" else "the fleet, with scripted proposals"
            print(f"{kind:24} {sum(not faults for faults in found.values())}/{len(own)}  {who}", flush=True)
            for name, faults in found.items():
                for fault in faults:
                    failed = True
                    print(f"    {name}: {fault}")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
