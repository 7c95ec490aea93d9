"""Avro single-object framing: two magic bytes, the schema's fingerprint, the body."""

import json
from collections.abc import Mapping
from importlib.resources import files
from io import BytesIO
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
    """One .avsc file. Changing its fields changes the fingerprint, and so makes a new format."""

    def __init__(self, name: str) -> None:
        self.name = name
        schema = json.loads(files(__package__).joinpath("avro", f"{name}.avsc").read_bytes())
        self._schema = parse_schema(schema)
        self.frame = MAGIC + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        out = BytesIO()
        out.write(self.frame)
        schemaless_writer(out, self._schema, fields)
        return out.getvalue()

    def decode(self, raw: bytes) -> Any:
        source = BytesIO(raw)
        if source.read(len(self.frame)) != self.frame:
            raise Rejected("unknown_fingerprint" if raw.startswith(MAGIC) else "not_avro")
        try:
            fields = schemaless_reader(source, self._schema)
        except Exception as error:  # fastavro's errors have no common class
            raise Rejected("malformed") from error
        if source.tell() != len(raw):
            raise Rejected("malformed")
        return fields
