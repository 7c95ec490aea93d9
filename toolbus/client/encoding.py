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
        return {_plain(key): _plain(item) for key, item in value.items()}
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
    for mask, kind in dict(_masks(value)).items():
        if mask and _encode(mask) in _encode(plain):
            raise TypeError(f"An argument is a {kind}. To send it, pass its get_secret_value().")
    return plain


def _masks(value: object) -> Iterator[tuple[str, str]]:
    """How each secret in it is shown, and its type."""
    if isinstance(value, Secret | SecretStr | SecretBytes):
        yield "*" * 10 if isinstance(value, SecretBytes) else str(value), type(value).__name__
    elif isinstance(value, BaseModel):
        value = [item for _, item in value]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = [*value, *value.values()]
    for part in value if isinstance(value, _SEQUENCES) else ():
        yield from _masks(part)
