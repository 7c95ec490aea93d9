"""Findings about a schema that lets a model send more, or know less, than it should."""

from collections.abc import Iterator
from typing import Any

from .closing import IN_PLACE, parts
from .dialect import Schema, children

_BOUNDED_FORMATS = {"date", "date-time", "time", "duration", "uuid", "uuid4", "ipv4", "ipv6"}
_STEPS = {"items": "[]", "prefixItems": "[]", "additionalProperties": ".*", "patternProperties": ".*"}
_COMPOSED = IN_PLACE | {"$ref"}


def looseness(document: dict[str, Any]) -> list[str]:
    defs = document.get("$defs", {})
    # A recursive root is also a definition, which would repeat every finding.
    root = document["properties"]
    seen = {id(sub) for sub in defs.values() if isinstance(sub, dict) and sub.get("properties") == root}
    return list(dict.fromkeys(_findings([document], defs, "", seen)))


def _findings(schemas: list[Schema], defs: dict[str, Schema], path: str, seen: set[int]) -> Iterator[str]:
    """`schemas` all describe the value at `path`."""
    name = path.removeprefix(".") or "the arguments"
    yield from (f"{name}: {finding}" for finding in _loose(schemas, defs))
    below: dict[str, list[Schema]] = {}
    for part in (part for schema in schemas for part in parts(schema, defs) if id(part) not in seen):
        seen.add(id(part))
        for sub, keyword, key in children(part):
            if keyword == "properties":
                below.setdefault(f"{path}.{key}", []).append(sub)
            elif keyword in _STEPS and isinstance(sub, dict):
                below.setdefault(path + _STEPS[keyword], []).append(sub)
    for place, subs in below.items():
        described = any(part.get("description") for sub in subs for part in parts(sub, defs))
        if not described and not place.endswith(("[]", ".*")):
            yield f"{place.removeprefix('.')}: has no description"
        yield from _findings(subs, defs, place, seen)


def _loose(schemas: list[Schema], defs: dict[str, Schema]) -> Iterator[str]:
    found = [part for schema in schemas for part in parts(schema, defs)]
    if False not in schemas and not any(part.keys() & {"type", "enum", "const"} for part in found):
        yield "takes any value; give it a type"
    for part in found:
        if part.keys() & {"enum", "const"}:
            continue
        kinds = part.get("type", ())
        if "string" in kinds and "maxLength" not in part and part.get("format") not in _BOUNDED_FORMATS:
            yield "is a string of any length; set maxLength"
        if "array" in kinds and "maxItems" not in part and part.get("items") is not False:
            yield "is an array of any length; set maxItems"
        if "array" in kinds and not part.keys() & {"items", "prefixItems"}:
            yield "takes any items; give them a type"
        others = part.get("additionalProperties", part.get("unevaluatedProperties"))
        if "object" in kinds and others is not False and not (others is None and part.keys() & _COMPOSED):
            yield "is an open object; declare its fields"
