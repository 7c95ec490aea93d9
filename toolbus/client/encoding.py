"""A call's arguments as JSON text."""

import dataclasses
import json
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from toolbus_schemas.events import MAX_ARGUMENT_BYTES

Arguments = Mapping[str, Any] | str | bytes | None

_MOST_DIGITS = 100
_TOO_DEEP = b'{"":' * 40 + b"0" + b"}" * 40
_SEQUENCES = (list, tuple, set, frozenset, deque)
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def encode_arguments(arguments: Arguments) -> bytes:
    """Nothing that a model writes is repaired or refused here: the executor does that, and audits it."""
    if not isinstance(arguments, str | bytes):
        try:
            arguments = _to_json(arguments)
        except RecursionError:
            return _TOO_DEEP
    if isinstance(arguments, str):
        arguments = arguments[: MAX_ARGUMENT_BYTES + 1].encode("utf-8", "backslashreplace")
    return arguments[: MAX_ARGUMENT_BYTES + 1]  # one byte over the limit is enough to be refused


def _to_json(arguments: object) -> str:
    try:
        return _encode(arguments)
    except TypeError:
        return _encode(_plain(arguments))


def _plain(value: object) -> object:
    """pydantic alone would write a model's NaN as null, a secret as its mask, and 100 as 1E+2."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (*_SEQUENCES, Iterator)):
        return list(map(_plain, value))
    if isinstance(value, Decimal) and abs(value.adjusted()) < _MOST_DIGITS:
        return f"{value:f}"
    plain = (
        value.model_dump(mode="json", by_alias=True)
        if isinstance(value, BaseModel)
        else to_jsonable_python(value)
    )
    # A model may leave a secret out, or reveal it.
    for mask, kind in _masks(value).items():
        if mask and _encode(mask) in _encode(plain):
            raise TypeError(f"An argument is a {kind}. To send it, pass its get_secret_value().")
    return plain


def _key(key: object) -> object:
    plain = _plain(key)
    return ",".join(map(str, plain)) if isinstance(plain, list) else plain


def _masks(root: object) -> dict[str, str]:
    """How each secret in it is shown, with its type."""
    masks, values, seen = {}, [root], set()
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Secret | SecretStr | SecretBytes):
            masks["*" * 10 if isinstance(value, SecretBytes) else str(value)] = type(value).__name__
        elif isinstance(value, BaseModel):
            values += [item for _, item in value]
            values += [getattr(value, name, None) for name in _computed(value)]
        elif dataclasses.is_dataclass(value):
            values += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        elif isinstance(value, Mapping):
            values += [*value, *value.values()]
        elif isinstance(value, _SEQUENCES):
            values += value
    return masks


def _computed(model: BaseModel) -> list[str]:
    """Only those declared as secrets: another could build new models without end."""
    fields = type(model).model_computed_fields
    return [name for name, field in fields.items() if "Secret" in str(field.return_type)]
