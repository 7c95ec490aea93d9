"""Avro single-object framing: two magic bytes, the schema's fingerprint, the body.

An Avro record is just its fields one after another. Each trip through fastavro costs microseconds,
so the bytes of fields that repeat are cached, and a payload is joined to them as it is.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from importlib.resources import files
from io import BytesIO
from typing import Any

from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import fingerprint, to_parsing_canonical_form

MAGIC = b"\xc3\x01"
_RECENT_STARTS = 4
_BYTES = [bytes([byte]) for byte in range(256)]


class Rejected(Exception):
    """Bytes that cannot be decoded or authenticated. `reason` is a fixed word, safe to log."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Format:
    """One .avsc file. Changing its fields changes the fingerprint, and so makes a new format.

    Its first `steady` fields take few different values. `start(*values)` gives the frame and those fields.
    """

    def __init__(self, name: str, steady: int = 0) -> None:
        self.name = name
        schema = json.loads(files(__package__).joinpath("avro", f"{name}.avsc").read_bytes())
        self._schema = parse_schema(schema)
        self.frame = MAGIC + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
        fields = schema["fields"]
        self.steady = [field["name"] for field in fields[:steady]]
        self._start = parse_schema(schema | {"fields": fields[:steady]})
        self.start = lru_cache(2048)(self._encode_start)
        self._recent: list[tuple[bytes, tuple[Any, ...]]] = []

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        return self.frame + _write(self._schema, fields)

    def decode(self, raw: bytes) -> Any:
        fields, end = self._read(raw, self._schema)
        if end != len(raw):
            raise Rejected("malformed")
        return fields

    def split(self, raw: bytes) -> tuple[tuple[Any, ...], bytes]:
        """The steady fields and the payload, of a format that has nothing else."""
        for start, values in self._recent:
            if raw.startswith(start):
                return values, payload_at(raw, len(start))
        fields, end = self._read(raw, self._start)
        values = tuple(fields.values())
        self._recent = [(raw[:end], values), *self._recent[: _RECENT_STARTS - 1]]
        return values, payload_at(raw, end)

    def _encode_start(self, *values: Any) -> bytes:
        return self.frame + _write(self._start, dict(zip(self.steady, values, strict=True)))

    def _read(self, raw: bytes, schema: Any) -> tuple[Any, int]:
        source = BytesIO(raw)
        if source.read(10) != self.frame:
            raise Rejected("unknown_fingerprint" if raw.startswith(MAGIC) else "not_avro")
        try:
            return schemaless_reader(source, schema), source.tell()
        except Exception as error:  # fastavro's errors have no common class
            raise Rejected("malformed") from error


def long(value: int) -> bytes:
    """An Avro long. A string or bytes is its size in this form, and then itself."""
    return _digits((value << 1) ^ (value >> 63))


def _digits(value: int) -> bytes:
    """Seven bits to a byte, lowest first. Times and durations differ only in the lowest."""
    return _BYTES[value] if value < 128 else _BYTES[value & 127 | 128] + _higher_digits(value >> 7)


_higher_digits = lru_cache(1024)(_digits)
number = lru_cache(1024)(long)  # for values that repeat


def payload_at(raw: bytes, position: int) -> bytes:
    """The bytes field that starts here and ends the record."""
    size = _size_within(len(raw) - position)
    if not raw.startswith(size, position):
        raise Rejected("malformed")
    return raw[position + len(size) :]


@lru_cache(1024)
def _size_within(length: int) -> bytes:
    """How a bytes field starts if it is this long in all."""
    width = 1 + (length > 2**6) + (length > 2**13 + 1) + (length > 2**20 + 2)
    if length < 1 or len(size := long(length - width)) != width:
        raise Rejected("malformed")
    return size


def _write(schema: Any, value: Any) -> bytes:
    out = BytesIO()
    schemaless_writer(out, schema, value)
    return out.getvalue()
