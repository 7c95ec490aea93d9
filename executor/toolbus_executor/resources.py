"""What a write locks: from a tool's `resource` option and a call's arguments to the keys."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from string import Formatter
from typing import Any
from uuid import UUID

from pydantic import BaseModel, RootModel

from .arguments import Arguments, InvalidArguments
from .options import check_parameters, is_async, names, signature

Resource = str | Sequence[str] | Callable[..., str | Sequence[str]]

_MAX_KEYS = 64
_KEY = (str, int, UUID)
_STEP = re.compile(r"[^.\[\]]+")


class Resources:
    """Raises ValueError for an option that cannot work."""

    def __init__(self, resource: Resource, arguments: Arguments) -> None:
        self.by_function = callable(resource)
        if callable(resource):
            self._keys = _function(resource)
        else:
            texts = names("resource", [resource] if isinstance(resource, str) else resource)
            templates = [_Template(text, arguments) for text in texts]
            self._keys = lambda _, args: [template.filled(args) for template in templates]

    def of(self, context: Any, args: Any) -> tuple[str, ...]:
        given = self._keys(context, args)
        keys = [given] if isinstance(given, _KEY) else list(given)
        if len(keys) > _MAX_KEYS:
            raise InvalidArguments(f"One call may touch at most {_MAX_KEYS} things.")
        for key in keys:
            if not isinstance(key, _KEY):
                raise TypeError("A resource function must give a string, or a list of strings.")
        found = tuple(sorted(set(map(_spelled, keys))))
        "".join(found).encode()  # half a surrogate pair could be neither locked nor audited
        return found


def _function(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    if is_async(function):
        raise ValueError("resource must be a plain, quick function: it is part of the gate.")
    with_context = len(signature(function).parameters) > 1
    check_parameters("resource", function, *(("ctx", "args") if with_context else ("args",)))
    return function if with_context else lambda _, args: function(args)


class _Template:
    def __init__(self, text: str, arguments: Arguments) -> None:
        if text in arguments.fields:
            raise ValueError(f"resource={text!r} would be one lock for all. Write 'name:{{{text}}}'.")
        self._parts: list[tuple[str, list[str], str]] = []
        for literal, name, spec, _ in Formatter().parse(text):
            path = [] if name is None else _STEP.findall(name) or [""]
            if path:
                arguments.require_fields("resource", path[:1])
            if path and arguments.may_be_list(path):
                raise ValueError(
                    f"resource would lock the list {name} as one thing, and not its items. "
                    "Give a function that returns a key for each."
                )
            self._parts.append((literal, path, spec or ""))

    def filled(self, args: Any) -> str:
        key = ""
        for literal, path, spec in self._parts:
            key += literal
            if path:
                value = args
                for step in path:
                    value = _inside(value, step)
                key += format(value, spec) if spec else _spelled(value)
        return key


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, RootModel) and step != "root":
        return _inside(value.root, step)
    if isinstance(value, BaseModel):
        return getattr(value, _fields_by_alias(type(value)).get(step, step))
    if isinstance(value, dict):
        return value.get(step)
    if isinstance(value, list | tuple | str) and step.isdigit():
        return value[int(step)]
    return None if value is None else getattr(value, step)


def _spelled(value: object) -> str:
    """One spelling for each value, whichever type a tool gives it."""
    if isinstance(value, Enum):
        return _spelled(value.value)
    if isinstance(value, RootModel):
        return _spelled(value.root)
    if isinstance(value, Decimal):
        digits = f"{value:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return str(value)


@lru_cache(4096)
def _fields_by_alias(model: type[BaseModel]) -> dict[str, str]:
    if model.model_config.get("validate_by_alias") is False:
        return {}
    return {
        alias: name
        for name, spec in model.__pydantic_fields__.items()
        for alias in getattr(spec.validation_alias, "choices", [spec.validation_alias])
        if isinstance(alias, str)
    }
