"""The walk gives the native validator's verdicts, for a number of steps that is proportional to its input."""

import itertools
import random

import jsonschema_rs
import pytest

from toolfleet_contracts.budget import Budget, OutOfTime
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.schemas import Schema, nodes
from toolfleet_contracts.schemas.dialect import Dialect
from toolfleet_contracts.schemas.graph import Graph
from toolfleet_contracts.schemas.patterns import Pattern
from toolfleet_contracts.schemas.walk import Walk

SCALARS = [None, True, False, 0, 1, 1.0, 2, 2.5, "", "a", "b", "ab", "1", "null", "[1]"]
RULES = [
    *({"type": name} for name in ("null", "boolean", "integer", "number", "string", "array", "object")),
    *({"type": ["string", "null"]}, {"enum": ["a", 1, [1]]}, {"const": "a"}, {"const": "b"}, {"minimum": 1}),
    *({"pattern": "^a"}, {"pattern": "^(?!b)"}, {"required": ["a"]}, {"minItems": 1}, {"uniqueItems": True}, {}),
    *({"maxProperties": 1}, {"dependentRequired": {"a": ["b"]}}, {"dependencies": {"b": ["a"]}}),
]
DRAFTS = [
    "http://json-schema.org/draft-07/schema#",
    *(f"https://json-schema.org/draft/{d}/schema" for d in ["2020-12"] * 3),
]


class CountedBudget(Budget):
    """Counts the walk's steps, and never runs out."""

    steps = 0

    def check(self):
        self.steps += 1

    def seconds_left(self):
        return 1


def any_value(chance, depth=3):
    kind = chance.randrange(3) if depth else 0
    if kind == 0:
        return chance.choice(SCALARS)
    parts = [any_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return parts if kind == 1 else dict(zip(chance.sample(["a", "b", "ab"], 3), parts, strict=False))


def any_schema(chance, depth=3, in_part=False):
    """References come only below a property or an item, since JSON Schema gives other cycles no meaning."""
    if in_part and chance.random() < 0.25:
        return chance.choice([{"$ref": "#"}, {"$ref": "#/$defs/other"}, False])
    if not depth:
        return dict(chance.choice(RULES))

    def same():
        return any_schema(chance, depth - 1, in_part)

    def part():
        return any_schema(chance, depth - 1, True)

    def tagged(text):
        return {"properties": {"a": {"const": text}, "b": part()}}

    makers = [
        lambda: chance.choice(RULES),
        lambda: {chance.choice(["anyOf", "oneOf", "allOf"]): [same(), same()]},
        lambda: {chance.choice(["anyOf", "oneOf"]): [tagged("a"), tagged("b"), same()]},
        lambda: {"not": same()},
        lambda: {"if": same(), "then": same(), "else": same()},
        lambda: {"dependentSchemas": {"a": same()}},
        lambda: {"properties": {"a": part(), "b": part()}},
        lambda: {"patternProperties": {chance.choice(["^a", "(?<!a)b"]): part()}},
        lambda: {chance.choice(["additionalProperties", "unevaluatedProperties", "propertyNames"]): part()},
        lambda: {chance.choice(["items", "contains", "unevaluatedItems"]): part()},
        lambda: {"prefixItems": [part()]},
        lambda: {"contains": part(), "maxContains": 1},
    ]
    return {name: rule for make in chance.sample(makers, chance.randint(1, 2)) for name, rule in make().items()}


def any_document(chance):
    return {"$schema": chance.choice(DRAFTS), "$defs": {"other": any_schema(chance, 2)}, **any_schema(chance)}


@pytest.mark.parametrize("seed", range(3))
def test_the_walk_agrees_with_the_native_validator_in_proportional_steps(seed):
    chance, verdicts = random.Random(seed), set()
    for _ in range(100):
        document = any_document(chance)
        native, root = jsonschema_rs.validator_for(document), Graph(document, Dialect(document, False)).root
        for _ in range(20):
            value, budget = any_value(chance), CountedBudget()
            fits = Walk(budget, max_width=chance.choice([0, 100])).fits(root, value)
            assert fits == native.is_valid(value), (document, value)
            assert budget.steps <= len(list(nodes(document))) * len(repr(value)) * 2
            verdicts.add(fits)
    assert verdicts == {True, False}


@pytest.mark.parametrize("seed", range(3))
def test_valid_arguments_are_kept_and_whatever_is_accepted_is_valid(seed):
    chance, changed = random.Random(seed), 0
    for _ in range(100):
        document = any_document(chance)
        native, schema = jsonschema_rs.validator_for(document), Schema(document)
        for _ in range(20):
            sent = {"a": any_value(chance, 2), "b": any_value(chance, 1)}
            read = dict(sent)
            try:
                changed += schema.check(read, budget=CountedBudget())
            except Refused:
                assert not native.is_valid(sent), (document, sent)
            else:
                assert native.is_valid(read), (document, sent)
                assert read == sent or not native.is_valid(sent), (document, sent)
    assert changed


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
@pytest.mark.parametrize("tagged", [True, False])
def test_a_wrong_leaf_of_a_recursive_union_is_named_in_steps_that_grow_with_its_depth(keyword, tagged):
    def branch(name):
        tag = {"op": {"const": name}} if tagged and keyword != "allOf" else {}
        return {"properties": {**tag, "args": {"items": {"$ref": "#"}}, "n": {"type": "integer"}}}

    value, budget = {"op": "or", "n": "x"}, CountedBudget()
    for _ in range(30):
        value = {"args": [value], "op": "or"}
    with pytest.raises(Refused) as caught:
        Schema({keyword: [branch("and"), branch("or")]}).check(value, budget=budget)
    assert caught.value.problem.message == f"`{'args[0].' * 30}n` must be of type integer."
    assert budget.steps < 10 * 30


def test_references_that_double_at_each_level_are_followed_once():
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in "ab"]} for n in range(40)}
    schema, budget = Schema({"$ref": "#/$defs/d0", "$defs": levels | {"d40": {"required": ["a"]}}}), CountedBudget()
    assert schema.check({"a": 1}, budget=budget) is False
    assert budget.steps < 5 * 40


@pytest.mark.parametrize(
    "document",
    [
        {"properties": {"a": {"$ref": "#it"}}, "$defs": {"x": {"$anchor": "it", "type": "integer"}}},
        {"$id": "urn:x", "properties": {"a": {"$ref": "#/$defs/a~1b%20c"}}, "$defs": {"a/b c": {"type": "integer"}}},
        {"properties": {"a": {"$ref": "in.json"}}, "$defs": {"x": {"$id": "in.json", "type": "integer"}}},
        {"properties": {"a": {"$dynamicRef": "#it"}}, "$defs": {"x": {"$dynamicAnchor": "it", "type": "integer"}}},
        {"allOf": [{"$ref": "#"}], "properties": {"a": {"type": "integer"}}},
    ],
)
def test_every_kind_of_reference_is_followed(document):
    with pytest.raises(Refused, match="`a` must be of type integer"):
        Schema(document).check({"a": "x"})


def test_a_long_list_of_wrong_items_is_read_only_as_far_as_the_message_goes():
    budget = CountedBudget()
    with pytest.raises(Refused, match=r"^`a\[0\]` must be of type integer; .* and more"):
        Schema({"properties": {"a": {"items": {"type": "integer"}}}}).check({"a": ["x"] * 50_000}, budget=budget)
    assert budget.steps < 30


@pytest.mark.parametrize(
    "source",
    [
        r"^(?=.*[A-Z])(?=.*\d).{3,}$",
        r"^(?!\s)[\w-]+$",
        r"(?<![^\W])\D$",
        r"^(?<x>.)\k<x>",
        r"^(?=\p{L})\S[^]",
        r"(?=)[$.]",
    ],
)
def test_a_pattern_that_backtracks_means_what_it_does_in_json_schema(source):
    native, pattern = jsonschema_rs.validator_for({"pattern": source}), Pattern(source)
    for text in map("".join, itertools.product("Aé1٣\n\r $", repeat=3)):
        assert pattern.is_in(text, CountedBudget()) == native.is_valid(text), text


def test_a_turn_shares_one_budget_and_each_call_keeps_a_little_of_its_own(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("toolfleet_contracts.budget.thread_time", lambda: now[0])
    budget, given = Budget(call_seconds=2, turn_seconds=3), []
    for _ in range(3):
        budget.next_call(0)
        given.append(budget.seconds_left())
        now[0] += given[-1] + 1e-9
        with pytest.raises(OutOfTime):
            budget.check()
    assert given == pytest.approx([2, 1, 0.0002])


def test_calls_that_are_accepted_at_an_ordinary_cost_leave_the_turns_budget_whole(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("toolfleet_contracts.budget.thread_time", lambda: now[0])
    budget = Budget(call_seconds=1, turn_seconds=1)
    for _ in range(8):
        budget.next_call(2**20)
        assert budget.seconds_left() == pytest.approx(1)
        now[0] += 0.9
        budget.accepted()
