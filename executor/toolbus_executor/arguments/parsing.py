"""Bytes to plain JSON data: the rules that need no schema."""

import math
from decimal import Decimal
from typing import Any

import jiter

from .refusal import field, invalid

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
TOO_LARGE = f"they are larger than {MAX_BYTES // 1024} KiB"
_TOO_DEEP = f"they are nested deeper than {MAX_DEPTH} levels"
_LARGEST = 10**308

# jiter's own messages quote the input, so they only select ours.
_CAUSES = {
    "EOF while": "the JSON is cut off",
    "trailing characters": "more follows the JSON; send exactly one object",
    "Detected duplicate key": "an object has a duplicate key",
    "unexpected end of hex escape": "a string holds half a surrogate pair",
    "lone leading surrogate": "a string holds half a surrogate pair",
    "invalid unicode": "a string is not UTF-8, or holds half a surrogate pair",
    "recursion limit": _TOO_DEEP,
    "number out of range": "a number is out of range",
}


class _Refused(Exception):
    """Gathers its path on the way out, so that good input pays for none."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str | int] = []


class Walk:
    """One reading, and what it met that only the schema can decide."""

    __slots__ = ("exact", "met_huge", "met_null")

    def __init__(self, exact: bool) -> None:
        self.exact = exact  # refuse a number that a float would round
        self.met_null = False
        self.met_huge = False  # a whole number beyond 64 bits, written as a float


def parse(raw: bytes, walk: Walk) -> dict[str, Any]:
    """Read one object, with keys sorted and `3.0` as `3`."""
    if len(raw) > MAX_BYTES:
        raise invalid(TOO_LARGE)
    value = _load(raw)
    if type(value) is str:
        value = _load(value.encode())
    if value is None:
        return {}
    if type(value) is not dict:
        raise invalid("they must be one JSON object")
    try:
        data: dict[str, Any] = _normalize(value, 1, walk)
    except _Refused as refused:
        raise invalid(f"{field(refused.path[::-1])} {refused.reason}") from None
    return data


def _load(raw: bytes) -> Any:
    try:
        # NaN is let through here and refused in the walk, which can name its field.
        return jiter.from_json(raw, catch_duplicate_keys=True, cache_mode="keys", float_mode="lossless-float")
    except ValueError as error:
        message = str(error)
    if not raw.strip():
        return None
    cause = next((ours for start, ours in _CAUSES.items() if message.startswith(start)), "they are not JSON")
    raise invalid(f"{cause} (at {message.rpartition(' at ')[2]})")


def _normalize(value: Any, depth: int, walk: Walk) -> Any:
    kind = type(value)
    if kind is dict or kind is list:
        if depth > MAX_DEPTH:
            raise invalid(_TOO_DEEP)
        if kind is dict and len(value) > 1:
            value = {key: value[key] for key in sorted(value)}
        try:
            for key, item in value.items() if kind is dict else enumerate(value):
                if type(item) is not str:
                    value[key] = _normalize(item, depth + 1, walk)
        except _Refused as refused:
            refused.path.append(key)
            raise
    elif kind is int:
        if abs(value) > _LARGEST:
            raise _Refused("is a number out of range")
    elif value is None:
        walk.met_null = True
    elif kind is not bool:
        return _number(value, walk)
    return value


def _number(written: jiter.LosslessFloat, walk: Walk) -> int | float:
    number = float(written)
    if not math.isfinite(number):
        raise _Refused("must be a finite number in range: NaN and Infinity are not JSON")
    whole = number.is_integer() and abs(number) < 2**63
    walk.met_huge |= abs(number) >= 2**63
    if number and (walk.exact or whole):
        # Go by the digits: as a float, 9007199254740993.0 is off by one.
        digits = written.as_decimal()
        if whole and digits == int(digits):
            return int(digits)
        if walk.exact and digits != Decimal(repr(number)):
            raise _Refused("has more digits than a number keeps; round it, or send a decimal as a string")
    return int(number) if whole else number
