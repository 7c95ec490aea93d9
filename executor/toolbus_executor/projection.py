"""A tool's return type as a projection: what it does not declare stays in the executor."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any, Final

from pydantic import BaseModel, TypeAdapter
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import PydanticCustomError, SchemaSerializer, SchemaValidator, core_schema

from .arguments.unions import TagsFirst
from .cores import Node, extras_of, nodes, rewritten, with_extras

_NO_FIELD: Final = "It has none of the fields"


class NoFieldFound(ValueError):
    """The log shows only an error's name."""


class Projection:
    """Its parts are not made at registration, when the type may name a class that is defined further down."""

    def __init__(self, declared: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(declared)

    def json(self, value: object, as_proof: bool = False) -> bytes:
        """Raises if the value does not fit. `as_proof`, also if it fits only by the type's defaults."""
        shaped = self._validator.validate_python(value, from_attributes=True, extra="ignore")
        if as_proof and self._took_nothing(value, shaped):
            raise NoFieldFound(_NO_FIELD)
        return self._serializer.to_json(
            shaped, by_alias=True, warnings="error", polymorphic_serialization=False
        )

    def build(self) -> None:
        _ = self._validator, self._serializer

    def _took_nothing(self, value: object, shaped: object) -> bool:
        if isinstance(value, type(shaped)) and not isinstance(value, dict):
            return False
        try:
            blank = self._validator.validate_python({})
        except Exception:  # something is required, and was given
            return False
        if is_dataclass(shaped) and isinstance(value, Mapping):
            return _keys_of(type(shaped), self.schema()).isdisjoint(value)
        return type(shaped) is type(blank) and _given(shaped) == _given(blank)

    @cached_property
    def _validator(self) -> SchemaValidator:
        schema = TagsFirst(self.schema()).schema
        for change in (_rows_in_dataclasses, _also_by_name, _not_from_nothing, _checked_once):
            schema = rewritten(schema, change)
        return SchemaValidator(schema, _use_prebuilt=False)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        """Validation leaves an instance's extras in it, and its class's own serializer would write them."""
        return SchemaSerializer(rewritten(self.schema(), _closed), _use_prebuilt=False)

    def schema(self) -> Any:
        self._adapter.rebuild()
        return self._adapter.core_schema


def _closed(node: Node) -> Node:
    node.pop("extras_schema", None)
    if node.get("serialization") == {"type": "any"}:  # as for a bounded TypeVar
        declared = {key: part for key, part in node.items() if key != "serialization"}
        # A subclass would show all its fields, and a masked value all of itself.
        if any(extras_of(n) or n.keys() & {"schema_ref", "serialization"} for n in nodes(declared)):
            node = declared
    return with_extras(node, "ignore") if extras_of(node) == "allow" else node


def _given(shaped: object) -> object:
    """Without its defaults, which may differ each time."""
    if isinstance(shaped, BaseModel):
        return {name: _given(getattr(shaped, name, None)) for name in shaped.model_fields_set}
    return shaped


def _keys_of(cls: type, schema: Any) -> set[str]:
    own = next(node for node in nodes(schema) if node.get("cls") is cls)
    fields = next(node for node in reversed(nodes(own)) if node["type"] == "dataclass-args")["fields"]
    keys = (field.get(kind) for field in fields for kind in ("name", "validation_alias"))
    return {key for key in keys if isinstance(key, str)}


def _needs_reading(field: Node) -> bool:
    """It may hold a row, of which only `__dict__` would be written, or has a validator, which may mask it."""
    parts = nodes(field)
    kinds = {part["type"].partition("-")[0] for part in parts}
    # With a serializer, as in Base64Bytes, a validator decodes what this value already is.
    masks = "function" in kinds and not any("serialization" in part for part in parts)
    return masks or bool(kinds & {"model", "dataclass", "definition"})


def _rows_in_dataclasses(node: Node) -> Any:
    """A plain dataclass checks nothing, so a copy of it gets the checks that matter."""
    if node["type"] != "dataclass" or is_pydantic_dataclass(node["cls"]):
        return node
    declared = {field["name"]: field["schema"] for field in node["schema"].get("fields", ())}
    checked = {name: schema for name, schema in declared.items() if _needs_reading(schema)}
    if not checked:
        return node

    def read(value: Any, validate: Callable[[Any], Any]) -> Any:
        if not isinstance(value, node["cls"]):
            return value
        held = {name: part for name in declared if (part := getattr(value, name, None)) is not None}
        value, shaped = copy.copy(value), validate(held)
        for name in held.keys() & checked:
            object.__setattr__(value, name, shaped[name])  # its class may be frozen
        return value

    # A validator may look at the other fields.
    fields = {
        name: core_schema.typed_dict_field(checked.get(name, core_schema.any_schema()), required=False)
        for name in declared
    }
    first = core_schema.no_info_wrap_validator_function(read, core_schema.typed_dict_schema(fields))
    return core_schema.chain_schema([first, node], ref=node.pop("ref", None))


def _also_by_name(node: Node) -> Node:
    """An alias is how a field is written out. A `validation_alias` of its own names the only source."""
    fields = node["fields"] if node["type"] in ("model-fields", "typed-dict") else {}
    for name, field in ({node["name"]: node} if node["type"] == "dataclass-field" else fields).items():
        if (alias := field.get("validation_alias")) and alias == field.get("serialization_alias"):
            field["validation_alias"] = [[alias], [name]]
    return node


def _not_from_nothing(node: Node) -> Any:
    """Any object fits a model whose fields all have defaults, even a row with items and no attributes."""
    fields = node["fields"].values() if node["type"] == "model-fields" else ()
    if {field["schema"]["type"] for field in fields} != {"default"}:
        return node

    def with_a_field(value: Any, validate: Callable[[Any], Any]) -> Any:
        _, _, given = read = validate(value)
        if not (given or isinstance(value, Mapping)):
            raise PydanticCustomError("no_field_found", _NO_FIELD)
        return read

    return core_schema.no_info_wrap_validator_function(with_a_field, node)


def _checked_once(node: Node) -> Any:
    """A model's validator has seen each instance, and might change it a second time."""
    inner = node
    # A serializer has such a type too, but a bare function.
    while inner["type"] in ("function-after", "function-wrap") and isinstance(inner["function"], dict):
        inner = inner["schema"]
    if inner is node or inner["type"] != "model":
        return node
    model = inner["cls"]
    again = model.model_config.get("revalidate_instances", "never")
    own = [validator.func for validator in model.__pydantic_decorators__.model_validators.values()]
    if again == "always" or node["function"]["function"] not in own:
        return node

    def unless_seen(value: Any, validate: Callable[[Any], Any]) -> Any:
        seen = isinstance(value, model) if again == "never" else type(value) is model
        return value if seen else validate(value)

    return core_schema.no_info_wrap_validator_function(unless_seen, node, ref=node.pop("ref", None))


ANY_JSON = Projection(Any)
