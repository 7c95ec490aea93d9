"""Forms of a tool's schema for strict modes, in which the provider makes the model keep to it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from .schemas import DEFS, Schema, is_plain_object, keep, respelled

_STRUCTURE = frozenset({"type", "enum", "anyOf", "$ref", "items", "properties", "required"})
_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})
_NUMBER_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Telling these in the description would leave a form that forbids valid arguments, or says nothing.
_UNFIT = {"allOf", "oneOf", "prefixItems", "patternProperties"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass(frozen=True)
class Mode:
    keywords: frozenset[str]
    formats: frozenset[str]
    all_required: bool
    recursion: bool
    limits: dict[str, int]
    # Whether a field that takes null may be required when it has a default.
    null_for_default: bool = True

    def allows(self, used: Counter[str]) -> bool:
        return all(used[name] <= limit for name, limit in self.limits.items())


# OpenAI's limits hold for each tool, Anthropic's for all strict tools of a request together.
OPENAI = Mode(
    keywords=_STRUCTURE | _NUMBER_BOUNDS | {"pattern", "minItems", "maxItems"},
    formats=_FORMATS,
    all_required=True,
    recursion=True,
    limits={"properties": 5000, "depth": 10, "enum values": 1000, "characters": 120_000, "long enum": 15_000},
)
# A write may change only the fields that it is given, whatever their defaults.
OPENAI_WRITE = replace(OPENAI, null_for_default=False)
ANTHROPIC = Mode(
    keywords=_STRUCTURE,
    formats=_FORMATS | {"uri"},
    all_required=False,
    recursion=False,
    limits={"tools": 20, "optional": 24, "unions": 16, "properties": 5000},
)


class _Unfit(Exception):
    """The mode cannot express this schema."""


def strict(root: dict[str, Any], mode: Mode) -> tuple[dict[str, Any], Counter[str]] | None:
    """The strict form and what it uses of the mode's limits, or None if there is no such form."""
    if not is_plain_object(root):
        return None
    translation = _Translation(root.get("$defs", {}), mode)
    try:
        form = translation.node(root, 0)
    except _Unfit:
        return None
    if translation.defs:
        form["$defs"] = translation.defs
    return (form, translation.used) if mode.allows(translation.used) else None


class _Translation:
    def __init__(self, source: dict[str, Schema], mode: Mode) -> None:
        self.defs: dict[str, Schema] = {}
        self.used = Counter(tools=1)
        self._source = source
        self._mode = mode

    def node(self, schema: Schema, depth: int) -> dict[str, Any]:
        if not isinstance(schema, dict):
            raise _Unfit
        schema = respelled(schema)
        if "enum" in schema:
            schema["type"] = self._enum_type(schema)
        # Each node is exactly one of a type, a union and a reference.
        if not _UNFIT.isdisjoint(schema) or len(schema.keys() & {"type", "anyOf", "$ref"}) != 1:
            raise _Unfit
        kinds = schema.get("type", ())
        closed = schema.pop("additionalProperties", None) is False
        node = keep(schema, self._taken(schema))
        self.used["unions"] += "anyOf" in node or isinstance(kinds, list)
        if "object" in kinds:
            if not closed:
                raise _Unfit
            node |= self._fields(schema, depth + 1)
        if "array" in kinds:
            node["items"] = self.node(schema.get("items"), depth)
        if "anyOf" in node:
            node["anyOf"] = [self.node(branch, depth) for branch in node["anyOf"]]
        if "$ref" in node:
            self._define(node["$ref"].removeprefix(DEFS), depth)
            if self._mode.all_required and len(node) > 1:  # there, a reference must stand alone
                node["anyOf"] = [{"$ref": node.pop("$ref")}]
        return node

    def _taken(self, schema: dict[str, Any]) -> set[str]:
        taken = set(self._mode.keywords)
        kinds = schema.get("type", ())
        if "object" not in kinds:
            if "properties" in schema:
                raise _Unfit
            taken.remove("required")
        if "array" not in kinds:
            taken -= {"items", "minItems", "maxItems"}
        if "string" in kinds and schema.get("format") in self._mode.formats:
            taken.add("format")
        if "(?" in schema.get("pattern", "").replace("(?:", ""):
            taken.discard("pattern")
        return taken

    def _enum_type(self, schema: dict[str, Any]) -> str | list[str]:
        values = schema["enum"]
        if not values or not all(type(value) in _TYPES for value in values):
            raise _Unfit
        found = sorted({_TYPES[type(value)] for value in values})
        stated = schema.get("type", found)
        if not all(kind in stated or (kind == "integer" and "number" in stated) for kind in found):
            raise _Unfit
        if "number" in found and "integer" in found:
            found.remove("integer")
        characters = sum(len(value) for value in values if isinstance(value, str))
        self.used.update({"enum values": len(values), "characters": characters})
        if len(values) > 250:
            self.used["long enum"] = max(self.used["long enum"], characters)
        return found if found[1:] else found[0]

    def _fields(self, schema: dict[str, Any], depth: int) -> dict[str, Any]:
        declared, required = schema.get("properties", {}), schema.get("required", [])
        if not declared.keys() >= set(required):
            raise _Unfit
        self.used["depth"] = max(self.used["depth"], depth)
        self.used.update(properties=len(declared), characters=sum(map(len, declared)))
        fields = {name: self.node(sub, depth) for name, sub in declared.items()}
        for name in declared.keys() - set(required):
            self.used["optional"] += 1
            # A union's tag often has a default, yet null in its place would hide which branch is meant.
            if not self._mode.all_required or fields[name].get("enum") == [declared[name].get("default")]:
                continue
            if not self._takes_null(declared[name]):
                fields[name] = _or_null(fields[name])
            elif not (self._mode.null_for_default and "default" in declared[name]):
                # Null may mean "clear it", and the model would have no way to say "leave it".
                raise _Unfit
        listed = list(declared if self._mode.all_required else required)
        return {"properties": fields, "required": listed, "additionalProperties": False}

    def _takes_null(self, schema: Schema) -> bool:
        schema = respelled(schema)
        if "$ref" in schema:
            return self._takes_null(self._source[schema["$ref"].removeprefix(DEFS)])
        if "anyOf" in schema:
            return any(map(self._takes_null, schema["anyOf"]))
        return "null" in schema.get("type", "null") and None in schema.get("enum", [None])

    def _define(self, name: str, depth: int) -> None:
        if self._mode.recursion and name in self.defs:
            return
        # Without recursion a definition is counted at each use, and the limits end a long expansion.
        if self.defs.get(name, {}) is None or not self._mode.allows(self.used):
            raise _Unfit
        self.defs[name] = None
        self.used["characters"] += len(name)
        self.defs[name] = self.node(self._source[name], depth)


def _or_null(node: dict[str, Any]) -> dict[str, Any]:
    if "anyOf" in node:
        return {**node, "anyOf": [*node["anyOf"], {"type": "null"}]}
    if node.get("type") in ("string", "integer", "number", "boolean") and "enum" not in node:
        return {**node, "type": [node["type"], "null"]}
    described = {"description": node.pop("description")} if "description" in node else {}
    return {"anyOf": [node, {"type": "null"}], **described}
