"""Converting arguments to a pydantic model at a bounded cost.

pydantic tries every member of a union in full, which is exponential in the depth of a recursive one, and it keeps every
error. So the model's core schema is rebuilt with guards that leave what it accepts as it is:

- A union tries only the members that an object's tag and required fields allow.
- Where that leaves several recursive members, each part of the value is converted once.
- A collection stops at its first wrong item.
- Unions, hashed collections and backtracking patterns look at the budget.

Each `{}` becomes an object with all its defaults, so arguments with more objects than the budget allows are refused.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import PydanticCustomError, PydanticKnownError, SchemaValidator, ValidationError, core_schema

from toolfleet_contracts.arguments import levels
from toolfleet_contracts.budget import Budget, OutOfTime
from toolfleet_contracts.schemas import field_name, invalid_arguments, patterns, too_costly
from toolfleet_contracts.schemas.faults import FORMS, MAX_FAULTS

Core = dict[str, Any]

_COLLECTIONS = frozenset({"list", "tuple", "deque", "set", "frozenset", "dict", "frozendict", "ordered-dict"})
_OBJECTS = frozenset({"model-fields", "dataclass-args", "typed-dict"})
#: The keys of a core schema under which there are others.
_INNER = frozenset(
    {"schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "json_schema", "python_schema"}
    | {"lax_schema", "strict_schema", "arguments_schema", "choices", "steps", "fields", "definitions"}
)
_HUGE_EXPONENT = re.compile(r"[eE][-+]?[\d_]{5}")
#: What it costs to build an object, and then to digest it: this much, and this much for each field with a default.
_SECONDS_PER_OBJECT, _SECONDS_PER_DEFAULT = 5e-6, 1e-6
#: The type of an error that stands for one further down, whose path is in its context.
_NESTED = "nested_error"
#: The form wanted, for the formats that only pydantic checks, by the type of its error.
_FORMS = {
    "timezone_aware": "end it with an offset, such as Z or +01:00",
    "timezone_naive": "leave out the offset, as in 2026-01-31T09:30:00",
    "uuid_parsing": FORMS["uuid"],
    "decimal_parsing": "digits with a point and no separators, such as 1234.50",
    "finite_number": "not NaN or Infinity",
    "ip_any_address": "such as 192.0.2.1 or 2001:db8::1",
    **dict.fromkeys(("ip_v4_network", "ip_any_network"), "such as 192.0.2.0/24"),
    **dict.fromkeys(("ip_v4_interface", "ip_any_interface"), "such as 192.0.2.1/24"),
    "ip_v6_network": "such as 2001:db8::/32",
    "ip_v6_interface": "such as 2001:db8::1/32",
}


@dataclass(slots=True)
class _Run:
    budget: Budget
    #: By union and value: the value, which keeps its id from being reused, and its conversion or its error.
    known: dict[tuple[int, int], tuple[Any, Any, Core | None]] = field(default_factory=dict)


_run: ContextVar[_Run] = ContextVar("conversion")


class Converter:
    def __init__(self, model: type[BaseModel]) -> None:
        schema: Any = model.__pydantic_core_schema__
        guards = _Guards(schema)
        # Without the private flag, pydantic would use each model's own validator in place of its guarded schema.
        self._validate = SchemaValidator(guards.add(schema, {}), _use_prebuilt=False).validate_json
        self._is_timed = guards.are_timed
        objects = [node["fields"] for node in _within(schema) if node["type"] in _OBJECTS]
        is_own_part = schema.get("schema", {}).get("type") == "definition-ref"
        self._seconds_per_object = max(
            (_SECONDS_PER_OBJECT + _SECONDS_PER_DEFAULT * _count_defaults(each) for each in objects[not is_own_part :]),
            default=0,
        )

    def convert(self, text: str, parsed: dict[str, Any], budget: Budget) -> Any:
        """Returns the model, or raises `Refused`."""
        token = _run.set(_Run(budget)) if self._is_timed else None
        try:
            if len(text) > 100 and text.count("{") * self._seconds_per_object > 2e-4:
                objects = sum(type(each) is dict for level in levels(parsed) for each in level)
                budget.afford(objects * self._seconds_per_object)
            return self._validate(text, strict=False)
        except OutOfTime as error:
            raise too_costly(error) from None
        except ValidationError as error:
            faults = (f"{field_name(_path(loc, parsed))} is invalid: {message}" for loc, message in _errors(error))
            raise invalid_arguments(list(dict.fromkeys(faults))) from None
        finally:
            if token:
                _run.reset(token)


def _within(schema: Any) -> Iterator[Core]:
    """A core schema and those inside it, but not defaults and metadata, which may look like one."""
    if isinstance(schema, dict) and isinstance(schema.get("type"), str):
        yield schema
        schema = [each for name, each in schema.items() if name in _INNER]
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from _within(each)


def _count_defaults(fields: Any) -> int:
    return sum(
        each["schema"]["type"] == "default" for each in (fields.values() if isinstance(fields, dict) else fields)
    )


def _errors(error: ValidationError) -> Iterator[tuple[tuple[str | int, ...], str]]:
    for each in error.errors(include_url=False, include_input=False)[: MAX_FAULTS + 1]:
        form = f" ({_FORMS[each['type']]})" if each["type"] in _FORMS else ""
        yield (*each["loc"], *(each["ctx"]["loc"] if each["type"] == _NESTED else ())), each["msg"] + form


def _path(loc: tuple[str | int, ...], value: Any) -> list[str | int]:
    """An error's location without the labels of unions' members, which name nothing in the arguments."""
    path = []
    for step in loc:
        if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            path.append(step)
            value = value[step]
    return path


class _Member(NamedTuple):
    """What a union's member asks of a value, as far as that shows without converting it."""

    #: `dict` or `list` for a member that takes only that, `object` if that is not known, and None for a scalar.
    kind: type | None
    required: frozenset[str] = frozenset()
    #: The texts that each of its `Literal` fields may have.
    tags: Mapping[str, frozenset[str]] = {}

    def may_take(self, value: Any) -> bool:
        if self.kind is not dict or not isinstance(value, dict):
            return self.kind is object or self.kind is type(value)
        for name, texts in self.tags.items():
            if isinstance(text := value.get(name), str) and text not in texts:
                return False
        return self.required <= value.keys()


class _Guards:
    def __init__(self, root: Core) -> None:
        self._definitions = {node["ref"]: node for node in _within(root) if "ref" in node}
        self.are_timed = False

    def add(self, schema: Any, config: Mapping[str, Any]) -> Any:
        """Returns a copy of a core schema, or of a list or a mapping of them, with the guards."""
        if isinstance(schema, list | tuple):
            return type(schema)(self.add(each, config) for each in schema)
        if not isinstance(schema, dict):
            return schema
        if not isinstance(kind := schema.get("type"), str):
            return {name: self.add(each, config) for name, each in schema.items()}
        config = schema.get("config", config)
        made = {name: self.add(each, config) if name in _INNER else each for name, each in schema.items()}
        if kind in _COLLECTIONS:
            made["fail_fast"] = True
            hashed = "items_schema" if kind in ("set", "frozenset") else "keys_schema"
            # Numbers can be chosen so that their hashes collide, which makes filling a set quadratic.
            if (kind in ("set", "frozenset") or hashed in made) and made.get(hashed, {}).get("type") != "str":
                made[hashed] = self._after(_on_time, made.get(hashed, {"type": "any"}))
        elif kind == "union":
            return self._union(schema, made)
        elif kind == "fraction":
            return self._wrapped(made, lambda: core_schema.no_info_before_validator_function(_small_exponent, made))
        elif kind == "str" and "pattern" in made:
            engine = made.get("regex_engine", config.get("regex_engine"))
            if engine == "python-re" or not isinstance(made["pattern"], str):
                return self._after(_matcher(re.compile(made.pop("pattern"))), made)
        return made

    def _after(self, function: Callable[[Any], Any], schema: Core) -> Any:
        return self._wrapped(schema, lambda: core_schema.no_info_after_validator_function(function, schema))

    def _wrapped(self, schema: Core, wrap: Callable[[], Any]) -> Any:
        """Returns what `wrap` puts around the schema, which takes over the name by which others refer to it."""
        self.are_timed = True
        name = {"ref": schema.pop("ref")} if "ref" in schema else {}
        return wrap() | name

    def _union(self, original: Core, union: Core) -> Any:
        choices = [each[0] if isinstance(each, tuple) else each for each in original["choices"]]
        members = {index: member for index, each in enumerate(choices) if (member := self._member(each, {})).kind}
        kinds = [member.kind for member in members.values()]
        if len(kinds) < 2 or (object not in kinds and len(set(kinds)) == len(kinds)):
            return union  # a list or an object enters one member at most
        recursive = {index for index in members if self._is_recursive(choices[index], (), set())}
        names = [name for member in members.values() for name in member.tags]
        tag = max(names, key=names.count, default=None)
        by_text = {
            text: {index: each for index, each in members.items() if text in each.tags.get(tag or "", [text])}
            for member in members.values()
            for text in member.tags.get(tag or "", ())
        }

        def pick(value: Any) -> str:
            _run.get().budget.check()
            text = value.get(tag) if isinstance(value, dict) else None
            near = by_text.get(text, members) if isinstance(text, str) else members
            left = [index for index, member in near.items() if member.may_take(value)]
            if len(left) == 1:
                return f"<{left[0]}>"
            return "<once>" if isinstance(value, dict | list) and recursive.intersection(left or members) else "<all>"

        def tagged() -> Any:
            options: dict[str, Any] = {"<all>": union}
            options["<once>"] = core_schema.no_info_wrap_validator_function(_once(id(pick)), union)
            for index in members:
                kept = [each for at, each in enumerate(union["choices"]) if at == index or at not in members]
                options[f"<{index}>"] = union | {"choices": kept}
            return core_schema.tagged_union_schema(options, pick)

        return self._wrapped(union, tagged)

    def _member(self, schema: Core, config: Mapping[str, Any]) -> _Member:
        kind = schema["type"]
        if kind == "definition-ref":
            return self._member(self._definitions[schema["schema_ref"]], config)
        if kind in ("model", "dataclass", "function-after") and not schema.get("custom_init"):
            return self._member(schema["schema"], schema.get("config", config))
        if kind in _COLLECTIONS:
            return _Member(dict if "dict" in kind else list)
        if kind not in _OBJECTS:
            return _Member(object if schema.keys() & _INNER else None)
        fields = schema["fields"]
        required, tags = set(), {}
        for name, each in fields.items() if isinstance(fields, dict) else ((each["name"], each) for each in fields):
            alias, config = each.get("validation_alias", name), schema.get("config", config)
            if alias != name and (not isinstance(alias, str) or config.get("validate_by_name")):
                continue
            inner = each["schema"]
            if (
                inner["type"] != "default"
                and each.get("required", schema.get("total", True))
                and each.get("init", True)
            ):
                required.add(alias)
            inner = inner["schema"] if inner["type"] == "default" and "on_error" not in inner else inner
            if inner["type"] == "literal" and all(isinstance(text, str) for text in inner["expected"]):
                tags[alias] = frozenset(inner["expected"])
        return _Member(dict, frozenset(required), tags)

    def _is_recursive(self, schema: Core, above: tuple[str, ...], seen: set[str]) -> bool:
        for name in {node["schema_ref"] for node in _within(schema) if node["type"] == "definition-ref"}:
            if name in above:
                return True
            if name not in seen:
                seen.add(name)
                if self._is_recursive(self._definitions[name], (*above, name), seen):
                    return True
        return False


def _once(union: int) -> Callable[[Any, Callable[[Any], Any]], Any]:
    """A validator that converts each value once for a union, and keeps only the deepest of its errors."""

    def convert(value: Any, handler: Callable[[Any], Any]) -> Any:
        known, key = _run.get().known, (union, id(value))
        if key not in known:
            try:
                known[key] = value, handler(value), None
            except ValidationError as error:
                loc, message = max(_errors(error), key=lambda each: len(each[0]))
                known[key] = value, None, {"message": message, "loc": loc}
        _, converted, fault = known[key]
        if fault:
            raise PydanticCustomError(_NESTED, "{message}", fault)
        return converted

    return convert


def _on_time(value: Any) -> Any:
    _run.get().budget.check()
    return value


def _small_exponent(value: Any) -> Any:
    if isinstance(value, str) and _HUGE_EXPONENT.search(value):
        raise ValueError("its exponent is too large")
    return _on_time(value)


def _matcher(original: re.Pattern[str]) -> Callable[[str], str]:
    import regex

    flags = sum(getattr(regex, flag.name or "", 0) for flag in re.RegexFlag(original.flags))
    pattern = regex.compile(original.pattern, flags)

    def match(text: str) -> str:
        if not patterns.search(pattern, text, _run.get().budget):
            raise PydanticKnownError("string_pattern_mismatch", {"pattern": original.pattern})
        return text

    return match
