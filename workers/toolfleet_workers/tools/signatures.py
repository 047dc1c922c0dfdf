"""A tool's signature, which gives both the schema that the model sees and the validator for its arguments."""

import contextlib
import copy
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.budget import Budget
from toolfleet_contracts.schemas import Schema, invalid_arguments, nodes
from toolfleet_workers.tools import fields, functions, secret_fields
from toolfleet_workers.tools.batch import BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.conversion import Converter
from toolfleet_workers.tools.injected import refuse_injected

_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_DATABASE_TYPES = ("Session", "Connection", "AsyncSession", "AsyncConnection")
_QUOTED_CONTAINER = re.compile(r'("(?:\s|\\[nrt])*+[\[{](?:[^"\\]|\\.)*+")|"(?:[^"\\]|\\.)*+"')
_MANY_DIGITS = re.compile(r"[\d.]{16}")


class Arguments(NamedTuple):
    """A call's arguments after validation."""

    #: The arguments as JSON text, which is what the ledger stores.
    text: str
    #: The arguments by name, converted to the tool's own types.
    values: dict[str, Any]
    #: The arguments as hooks get them: an object with attributes for a typed tool, a dict for a JSON Schema tool.
    args: Any


class PlainSignature:
    """A signature given as a JSON Schema. Its handler is called as `handler(ctx, arguments)`."""

    #: Only a typed tool has fields whose defaults the fleet applies.
    top_fields: tuple[fields.Field, ...] = ()
    has_factories = False
    #: Whether the handler gets the JSON values themselves, with no conversion to types.
    _is_plain = True
    #: Whether loading arguments runs the application's code, such as a validator.
    runs_code = False

    def __init__(self, schema: Mapping[str, Any], local_times: bool = False) -> None:
        """local_times: a date and time may lack its offset, because whatever gets the arguments decides about that."""
        document = {"type": "object", **copy.deepcopy(dict(schema))}
        if document["type"] != "object":
            raise ValueError('its schema must have the type "object"')
        self.schema = Schema(document, local_times=local_times, makes_integers=self._is_plain)

    @property
    def names(self) -> set[str] | None:
        """The names of the arguments, or None if the schema lists none."""
        return set(self.schema.document.get("properties", ())) or None

    def secrets(self, named: Set[str]) -> set[str]:
        """The names of the secret fields at any depth: those that are `named`, and those that are marked."""
        return secret_fields.in_schema(self.schema.document) | named

    def load(self, text: str, parsed: dict[str, Any]) -> Arguments:
        """Validate arguments that come from the ledger or from a tool's code. Raises `Refused` if they are invalid."""
        budget = Budget.for_admitted()
        return self.convert(self.read(text, parsed, budget), parsed, budget)

    def read(self, text: str, parsed: dict[str, Any], budget: Budget) -> str:
        """Check arguments against the schema, given both as JSON text and parsed. Raises `Refused` if they break it.

        Returns the text of the values as they were read, and changes `parsed` to them in place.
        """
        return to_text(parsed) if self.schema.check(parsed, text, budget) or not parsed else text

    def convert(self, text: str, parsed: dict[str, Any], budget: Budget) -> Arguments:
        """Give arguments that have been read the tool's own types. Raises `Refused` if those do not take them."""
        return Arguments(text, parsed, parsed)

    def bind(self, handler: Callable[..., Any], ctx: Context, arguments: Arguments) -> Callable[..., Any]:
        return lambda **hidden: handler(ctx, arguments.args, **hidden)


class ModelSignature(PlainSignature):
    """A signature given as a pydantic model.

    The JSON Schema is checked first, so pydantic never coerces a wrong type.
    """

    _is_plain = False

    def __init__(self, model: type[BaseModel]) -> None:
        self._model = model
        self._names = {name: field.alias or name for name, field in model.model_fields.items()}
        schema = model.model_json_schema(schema_generator=_ClosedSchemaGenerator)
        for key in ("title", "description"):
            schema.pop(key, None)
        super().__init__(schema, local_times=True)
        self._to_model = Converter(model).convert
        self._has_decimals = any(node.get("type") == "decimal" for node in nodes(model.__pydantic_core_schema__))
        self.has_factories = any("default_factory" in node for node in nodes(model.__pydantic_core_schema__))
        self.runs_code = any(map(_calls_application, nodes(model.__pydantic_core_schema__)))
        self.top_fields = fields.fields_of(model)

    def secrets(self, named: Set[str]) -> set[str]:
        marked = super().secrets(named)
        return marked.union(secret_fields.in_model(self._model, marked))

    def read(self, text: str, parsed: dict[str, Any], budget: Budget) -> str:
        read = super().read(text, parsed, budget)
        if self._has_decimals and parsed and (maybe_rounded := _long_fractions(text)):
            values = self.convert(read, parsed, budget).values
            if not maybe_rounded.isdisjoint(_decimals(_ANY.dump_python(values))):
                raise invalid_arguments(["A number has too many digits to be read exactly; write it as a string"])
        return read

    @property
    def names(self) -> set[str]:
        return set(self._names.values())

    def convert(self, text: str, parsed: dict[str, Any], budget: Budget) -> Arguments:
        model = self._to_model(text, parsed, budget)
        return Arguments(text, self._values(model), model)

    def _values(self, model: BaseModel) -> dict[str, Any]:
        return {self._names[name]: value for name, value in model.__dict__.items()}


class FunctionSignature(ModelSignature):
    """A signature made from a function's parameters, except the one that takes the `Context`, and `hidden`."""

    def __init__(self, function: Callable[..., Any], hidden: Collection[str] = ()) -> None:
        self._context: str | None = None
        numbered: dict[str, Any] = {}
        for parameter in functions.parameters_of(function, without=hidden):
            name, annotation, default, description = parameter
            if parameter.is_context:
                self._context = name
                continue
            if (
                getattr(parameter.bare_type, "__name__", "") in _DATABASE_TYPES
                and "sql" in parameter.bare_type.__module__
            ):
                raise ValueError(
                    f"its parameter {name!r} needs a connection; pass database=engine, or mark it with Depends"
                )
            refuse_injected(name, annotation, default)
            if annotation is inspect.Parameter.empty:
                raise ValueError(f"its parameter {name!r} has no type annotation")
            default = ... if default is inspect.Parameter.empty else default
            declared = FieldInfo.from_annotated_attribute(annotation, default)
            if declared.validation_alias not in (None, name):
                raise ValueError(f"its parameter {name!r} has an alias; for such a name, use add_tool")
            field = Field(alias=name, description=declared.description or description)
            # Numbered fields, because a parameter may be called `schema`, `copy` or `_id`.
            numbered[f"f{len(numbered)}"] = (Annotated[annotation, field], default)
        super().__init__(create_model("Arguments", __config__=ConfigDict(extra="forbid"), **numbered))

    def bind(self, handler: Callable[..., Any], ctx: Context, arguments: Arguments) -> Callable[..., Any]:
        values = {**arguments.values, self._context: ctx} if self._context else arguments.values
        return lambda **hidden: handler(**values, **hidden)

    def convert(self, text: str, parsed: dict[str, Any], budget: Budget) -> Arguments:
        values = self._values(self._to_model(text, parsed, budget))
        return Arguments(text, values, SimpleNamespace(**values))


def batch_signature(function: Callable[..., Any], hidden: Collection[str]) -> ModelSignature:
    """Return the signature of the model `M` in `def handler(ctx, items: list[BatchItem[M]])`."""
    parameters = [each for name, each in functions.open_parameters(function).items() if name not in hidden]
    if len(parameters) == 2:
        match typing.get_args(functions.annotation_of(function, parameters[1])):
            case (item,) if typing.get_origin(item) is BatchItem:
                (model,) = typing.get_args(item)
                if isinstance(model, type) and issubclass(model, BaseModel):
                    refuse_injected(parameters[1].name, model)
                    return ModelSignature(model)
    raise ValueError("a batch handler takes (ctx, items: list[BatchItem[M]]), where M is a pydantic model")


def _calls_application(node: dict[str, Any]) -> bool:
    """Whether a node of a core schema has a validator or a factory that is neither pydantic's nor Python's own."""
    function = node.get("function") or node.get("default_factory")
    if not callable(function):
        return node.get("post_init") in (True, "model_post_init") or node.get("custom_init") is True
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return not package.startswith("pydantic") and (package == "functools" or package not in sys.stdlib_module_names)


def _long_fractions(text: str) -> set[Decimal]:
    """Find the JSON fractions with more digits than a float is sure to keep, and return them as a float rounds them.

    Such an amount may have been rounded already, by pydantic or by whatever parsed the model's response.
    """
    found = set()

    def note(number: str) -> None:
        if len(number.lower().partition("e")[0].replace(".", "").strip("-0")) > sys.float_info.dig:
            found.add(Decimal(repr(float(number))))

    if _MANY_DIGITS.search(text):
        # A string may hold an array or an object that is read out of its quotes.
        for quoted in filter(_MANY_DIGITS.search, _QUOTED_CONTAINER.findall(text)):
            with contextlib.suppress(ValueError, RecursionError):
                json.loads(json.loads(quoted), parse_float=note)
        json.loads(text, parse_float=note)
    return found


def _decimals(value: object) -> Iterator[Decimal]:
    if isinstance(value, Decimal):
        yield value
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _decimals(item)


class _ClosedSchemaGenerator(GenerateJsonSchema):
    """Generates schemas whose objects refuse undeclared fields. Field titles are left out, as they only cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: core_schema.CoreSchema, mode: Any = "validation") -> JsonSchemaValue:
        document = super().generate(schema, mode)
        for node in (document, *document.get("$defs", {}).values()):
            if "properties" in node:
                node.setdefault("additionalProperties", False)
        return document
