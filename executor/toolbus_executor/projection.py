"""A tool's return type as a projection: what it does not declare stays in the executor."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import BaseModel, TypeAdapter


class Projection:
    def __init__(self, declared: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(declared)

    def json(self, value: object) -> bytes:
        """Raises whatever pydantic does, if the value does not fit."""
        shaped = self._adapter.validator.validate_python(value, from_attributes=True, extra="ignore")
        closed = _closed(shaped) if self._open else shaped
        return self._adapter.serializer.to_json(closed, by_alias=True, warnings="error")

    @cached_property
    def _open(self) -> bool:
        """Not at registration, when the type may still name a class that is defined further down."""
        return _allows_extras(self._adapter.core_schema)


def _allows_extras(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema.get("extra_fields_behavior") == "allow" or any(map(_allows_extras, schema.values()))
    return isinstance(schema, list | tuple) and any(map(_allows_extras, schema))


def _closed(value: Any) -> Any:
    """A copy without extras. Validation drops them from a dict, but leaves an instance as it is."""
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _closed(item)
        return mapping
    if isinstance(value, list | tuple | set | frozenset | deque):
        return getattr(value, "_make", type(value))(map(_closed, value))
    if isinstance(value, Iterator):
        return map(_closed, value)
    if isinstance(value, BaseModel):
        model = copy.copy(value)
        vars(model).update({name: _closed(item) for name, item in vars(value).items()})
        if model.model_extra:
            model.model_extra.clear()
        return model
    if dataclasses.is_dataclass(value):
        closed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(closed, field.name, _closed(getattr(value, field.name)))
        return closed
    return value


ANY_JSON = Projection(Any)
