"""A tool's return type as a projection: what it does not declare stays in the executor."""

from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer

_EXTRAS = ("extra_fields_behavior", "extra_behavior")


class Projection:
    def __init__(self, declared: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(declared)

    def json(self, value: object) -> bytes:
        """Raises whatever pydantic does, if the value does not fit."""
        shaped = self._adapter.validator.validate_python(value, from_attributes=True, extra="ignore")
        return self._serializer.to_json(shaped, by_alias=True, warnings="error")

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        """Validation leaves an instance's extras in it, and its class's own serializer would write them.

        Not made at registration, when the type may still name a class that is defined further down.
        """
        return SchemaSerializer(_closed(self._adapter.core_schema), _use_prebuilt=False)


def _closed(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_closed, schema))
    if type(schema) is not dict:
        return schema
    closed = {key: _closed(part) for key, part in schema.items() if key != "extras_schema"}
    return closed | {key: "ignore" for key in _EXTRAS if schema.get(key) == "allow"}


ANY_JSON = Projection(Any)
