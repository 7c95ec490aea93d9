"""Avro single-object framing: two magic bytes, the schema's fingerprint, the body."""

import json
from collections.abc import Mapping
from functools import lru_cache
from importlib.resources import files
from io import BytesIO
from operator import itemgetter
from typing import Any

from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import fingerprint, to_parsing_canonical_form

MAGIC = b"\xc3\x01"


class Rejected(Exception):
    """Bytes that cannot be decoded or authenticated. `reason` is a fixed word, safe to log."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Format:
    """One .avsc file. Changing its fields changes the fingerprint, and so makes a new format.

    Its first `steady` fields take few different values, so their bytes are cached. An Avro record is
    just its fields one after another.
    """

    def __init__(self, name: str, steady: int = 0) -> None:
        self.name = name
        schema = json.loads(files(__package__).joinpath("avro", f"{name}.avsc").read_bytes())
        self._schema = parse_schema(schema)
        self.frame = MAGIC + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
        fields = schema["fields"]
        self._start, self._rest = (
            parse_schema(schema | {"fields": f}) for f in (fields[:steady], fields[steady:])
        )
        self._names = [field["name"] for field in fields[:steady]]
        self._steady = itemgetter(*self._names) if steady else None
        self._cached_start = lru_cache(2048)(self._encode_start)
        self._last: tuple[bytes, dict[str, Any]] = (b"", {})

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        out = BytesIO()
        out.write(self._cached_start(self._steady(fields)) if self._steady else self.frame)
        schemaless_writer(out, self._rest, fields)
        return out.getvalue()

    def _encode_start(self, values: tuple[Any, ...]) -> bytes:
        out = BytesIO()
        schemaless_writer(out, self._start, dict(zip(self._names, values, strict=True)))
        return self.frame + out.getvalue()

    def decode(self, raw: bytes) -> Any:
        if not raw.startswith(self.frame):
            raise Rejected("unknown_fingerprint" if raw.startswith(MAGIC) else "not_avro")
        return _read(raw, len(self.frame), self._schema)

    def decode_alike(self, raw: bytes) -> Any:
        """Like `decode`, and quicker where a record's steady fields are mostly those of the one before."""
        start, steady = self._last
        if steady and raw.startswith(start):
            return steady | _read(raw, len(start), self._rest)
        fields = self.decode(raw)
        values = tuple(fields[name] for name in self._names)
        self._last = self._cached_start(values), dict(zip(self._names, values, strict=True))
        return fields


def _read(raw: bytes, start: int, schema: Any) -> Any:
    source = BytesIO(raw)
    source.seek(start)
    try:
        fields = schemaless_reader(source, schema)
    except Exception as error:  # fastavro's errors have no common class
        raise Rejected("malformed") from error
    if source.tell() != len(raw):
        raise Rejected("malformed")
    return fields
