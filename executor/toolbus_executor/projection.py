"""A tool's return type as a projection: what it does not declare stays in the executor."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from .arguments.unions import TagsFirst
from .cores import Node, extras_of, nodes, rewritten, with_extras


class Projection:
    """Its parts are not made at registration, when the type may name a class that is defined further down."""

    def __init__(self, declared: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(declared)

    def json(self, value: object) -> bytes:
        """Raises whatever pydantic does, if the value does not fit."""
        shaped = self._validator.validate_python(value, from_attributes=True, extra="ignore")
        return self._serializer.to_json(shaped, by_alias=True, warnings="error")

    @cached_property
    def _validator(self) -> SchemaValidator:
        bounded = TagsFirst(self.schema()).schema
        checked = rewritten(bounded, lambda node: _checked_once(_also_by_name(node)))
        return SchemaValidator(checked, _use_prebuilt=False)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        """Validation leaves an instance's extras in it, and its class's own serializer would write them."""
        return SchemaSerializer(rewritten(self.schema(), _closed), _use_prebuilt=False)

    def schema(self) -> Any:
        self._adapter.rebuild()
        return self._adapter.core_schema


def _closed(node: Node) -> Node:
    node.pop("extras_schema", None)
    # As for a bounded TypeVar: a subclass would show all its fields.
    if node.get("serialization") == {"type": "any"} and any(
        extras_of(n) or "schema_ref" in n for n in nodes(node)
    ):
        del node["serialization"]
    return with_extras(node, "ignore") if extras_of(node) == "allow" else node


def _also_by_name(node: Node) -> Node:
    """An alias is how a field is written out. A `validation_alias` of its own names the only source."""
    fields = node["fields"] if node["type"] in ("model-fields", "typed-dict") else {}
    for name, field in ({node["name"]: node} if node["type"] == "dataclass-field" else fields).items():
        if (alias := field.get("validation_alias")) and alias == field.get("serialization_alias"):
            field["validation_alias"] = [[alias], [name]]
    return node


def _checked_once(node: Node) -> Any:
    """A model's validator has seen each instance, and might change it a second time."""
    inner = node
    while inner["type"] in ("function-after", "function-wrap"):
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
