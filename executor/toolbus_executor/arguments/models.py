"""What is particular to pydantic: a model's schema, and its errors without the values they quote."""

import re
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import ErrorDetails, PydanticKnownError, SchemaValidator, core_schema

from ..cores import Node, by_ref, classes_below, extras_of, nodes, rewritten, with_extras
from .refusal import clip, field
from .unions import LABEL, Steering, as_json

# The parts of pydantic's messages that come from the input.
_FROM_INPUT = {"error": "\0", "tag": "\0", "encoding_error": "\0", "attribute": "\0", "tz_actual": 0}
_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
# Python writes 0.00000001 as 1E-8. A longer exponent is a short way to ask for a gigabyte of digits.
_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?$"
_CLOCKS = {"now", "utcnow", "today", "time", "time_ns"}
_OWN_CHECK = "fails the tool's own check; see its description"


class _Generator(GenerateJsonSchema):
    has_decimal = False
    by_ref: dict[str, Node]

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title that repeats the name only costs tokens

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        described = super().str_schema(schema)
        flags = getattr(schema.get("pattern"), "flags", 0)
        if letters := "".join(letter for letter, flag in _FLAGS.items() if flags & flag):
            described["pattern"] = f"(?{letters}){described['pattern']}"
        return described

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        self.has_decimal = True
        text = {"type": "string", "pattern": _DECIMAL, "maxLength": 100}
        return {"anyOf": [super().decimal_schema(schema)["anyOf"][0], text]}

    def _common_dict_schema(self, schema: Any) -> JsonSchemaValue:
        keys = schema.get("keys_schema", {"type": "any"})
        while "schema_ref" in keys:
            keys = self.by_ref[keys["schema_ref"]]
        # pydantic takes a reference for one to a string. If it is to a number, no key would pass.
        keys = {name: part for name, part in keys.items() if name != "ref"}
        described = super()._common_dict_schema(schema | {"keys_schema": keys})
        key = self.generate_inner(keys)
        if key.get("type") == "integer" and "enum" in key:
            described["propertyNames"] = {"enum": [str(number) for number in key["enum"]]}
        elif key.get("type") == "integer":
            # One spelling for each number, or "1" and "01" would become one key and lose a value.
            described["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        return described

    def model_field_schema(self, schema: core_schema.ModelField) -> JsonSchemaValue:
        alias = schema.get("validation_alias")
        if isinstance(alias, list) and not any(isinstance(path, list) and len(path) == 1 for path in alias):
            raise ValueError(f"A schema cannot describe the AliasPath {alias}: use a nested model.")
        return super().model_field_schema(schema)


def schema_of(model: type[BaseModel]) -> tuple[dict[str, Any], bool]:
    """The model's schema, and whether it has a Decimal anywhere."""
    generator = _Generator()
    try:
        model.model_rebuild()
        core = model.__pydantic_core_schema__
        generator.by_ref = by_ref(core)
        return generator.generate(core), generator.has_decimal
    except (PydanticUserError, NameError) as error:
        raise ValueError(f"{model.__name__} has no JSON Schema: {str(error).splitlines()[0]}") from None


def reader_of(model: type[BaseModel]) -> Callable[[bytes], Any]:
    """It drops no field. Else a union whose fitting member fails a check would fall back to a smaller one."""
    schema = model.__pydantic_core_schema__
    # What the author's own code adds to the input may be dropped.
    lenient = classes_below(schema, _reshapes) - classes_below(schema, lambda node: node["type"] == "union")

    def strict(node: Node) -> Node:
        drops = extras_of(node) == "ignore" and node.get("cls") not in lenient
        return with_extras(node, "forbid") if drops else node

    steering = Steering(rewritten(schema, lambda node: _enums_by_value(strict(node))))
    validator = SchemaValidator(steering.schema, _use_prebuilt=False)

    def read(canonical: bytes) -> Any:
        steering.begin(len(canonical))
        return validator.validate_json(canonical)

    return read


def _enums_by_value(node: Node) -> Any:
    """pydantic lists `Literal[Colour.RED]` as "red", and then refuses that."""
    constants = node.get({"literal": "expected", "tagged-union": "choices"}.get(node["type"], ""), ())
    members = {
        value: each for each in constants if (value := as_json(each)) != each and isinstance(value, Hashable)
    }
    if not members:
        return node
    if "choices" in node:
        return node | {"choices": constants | {value: constants[each] for value, each in members.items()}}

    def member(value: Any) -> Any:
        found = members.get(value) if isinstance(value, Hashable) else None
        same = found is not None and isinstance(found.value, bool) == isinstance(value, bool)  # true is not 1
        return found if same else value

    return core_schema.no_info_before_validator_function(member, node, ref=node.pop("ref", None))


def _reshapes(node: Node) -> bool:
    own = node.get("schema", node) if extras_of(node) else node
    return own["type"] in ("function-before", "function-wrap")


def has_changing_default(model: type[BaseModel]) -> bool:
    """Whether a default factory, at any depth, might give something else each time."""
    defaults = nodes(model.__pydantic_core_schema__)
    factories = [
        n["default_factory"]
        for n in defaults
        if "default_factory" in n and not n.get("default_factory_takes_data")
    ]
    return any(_reads_a_clock(factory) or factory() != factory() for factory in factories)


def _reads_a_clock(factory: Any) -> bool:
    """Told by its names, since a clock may well give the same twice."""
    factory = getattr(factory, "func", factory)
    used = getattr(getattr(factory, "__code__", None), "co_names", ())
    return not _CLOCKS.isdisjoint((getattr(factory, "__name__", ""), *used))


def model_problems(error: ValidationError, data: Any) -> Iterator[str]:
    for details in error.errors(include_url=False, include_input=False):
        yield f"{field(_path(details, data))}: {clip(_reason(details), 200).rstrip('.')}"


def _path(details: ErrorDetails, data: Any) -> list[str | int]:
    """The error's location, without the labels that pydantic adds for the members of a union."""
    path = []
    for step in details["loc"]:
        if step in (range(len(data)) if type(data) is list else data if type(data) is dict else ()):
            path.append(step)
            data = data[step]
        elif step is details["loc"][-1] and details["type"] == "missing":
            path.append(step)
    return path or [step for step in details["loc"][:1] if not str(step).startswith(LABEL)]


def _reason(details: ErrorDetails) -> str:
    context = details.get("ctx", {})
    if details["type"] in ("value_error", "assertion_error"):
        return _literal_message(context.get("error")) or _OWN_CHECK
    blanked = {name: _FROM_INPUT.get(name, held) for name, held in context.items()}
    try:
        message = PydanticKnownError(cast(Any, details["type"]), blanked or None).message()
    except KeyError, TypeError:
        return _OWN_CHECK
    start, blanked_part, _ = message.partition(", got")[0].partition("\0")
    return start.rstrip(" ,:'") if blanked_part else start


def _literal_message(error: object) -> str | None:
    """A validator's message, if it stands in the source word for word and so cannot hold the input."""
    if not isinstance(error, Exception):
        return None
    message = str(error)
    frames = traceback.walk_tb(error.__traceback__)
    return message if any(message in frame.f_code.co_consts for frame, _ in frames) else None
