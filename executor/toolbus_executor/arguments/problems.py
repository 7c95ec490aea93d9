"""Say why a value fails a schema, from the schema alone.

The validator's own errors quote the value, and under a union it builds one for every wrong item
(a second for 256 KiB). This walk is lazy and asks the validator only yes or no.
"""

import json
from collections.abc import Iterator
from typing import Any

from .closing import parts
from .dialect import Schema
from .refusal import Path, clip, field
from .rules import Rules

_TYPES = {"integer": "an integer", "object": "an object", "array": "an array", "null": "null"}
_LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "greater than {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters long",
    "maxLength": "at most {} characters long",
    "pattern": "matching {}",
    "format": "in the format {}",
    "minItems": "with at least {} items",
    "maxItems": "with at most {} items",
    "minProperties": "with at least {} fields",
    "maxProperties": "with at most {} fields",
}
_QUOTED = ("contains", "minContains", "maxContains", "not", "propertyNames")


def problems(rules: Rules, schema: Schema, value: Any, path: Path = ()) -> Iterator[str]:
    """At least one problem if the value fails, and none if it passes."""
    if rules.accepts(schema, value):
        return
    found = False
    if isinstance(schema, dict):
        for problem in _within(rules, schema, value, path):
            found = True
            yield problem
    if not found:
        yield f"{field(path)} must be {_expected(rules, schema)}"


def _within(rules: Rules, schema: dict[str, Any], value: Any, path: Path) -> Iterator[str]:
    if type(value) is dict:
        yield from _wrong_keys(rules, schema, value, path)
    for key, sub in rules.members(schema, value):
        if sub is not False or type(value) is list:
            yield from problems(rules, sub, value[key], (*path, key))
    for sub in rules.binding(schema, value):
        yield from problems(rules, sub, value, path)
    for union in ("anyOf", "oneOf"):
        if union in schema:
            matches = sum(rules.accepts(branch, value) for branch in schema[union])
            if not matches:
                yield from _no_branch(rules, schema[union], value, path)
            elif matches > 1 and union == "oneOf":
                yield f"{field(path)} must be only one of: {_any_of(rules, schema[union])}"


def _wrong_keys(rules: Rules, schema: dict[str, Any], value: dict[str, Any], path: Path) -> Iterator[str]:
    known = clip(", ".join(schema.get("properties", ())), 120)
    hint = f" (known: {known})" if known else ""
    for key, sub in rules.members(schema, value):
        if sub is False:
            yield f"{field((*path, key))} is an unknown field{hint}"
            hint = ""
    if schema.get("unevaluatedProperties") is False:
        declared = {name for part in parts(schema, rules.defs) for name in part.get("properties", ())}
        yield from (f"{field((*path, key))} is an unknown field" for key in value if key not in declared)
    needed = list(schema.get("required", ()))
    for key, names in schema.get("dependentRequired", {}).items():
        needed += names if key in value else ()
    yield from (f"{field((*path, name))} is required" for name in needed if name not in value)


def _no_branch(rules: Rules, branches: list[Schema], value: Any, path: Path) -> Iterator[str]:
    candidates = rules.candidates(branches, value)
    if not candidates:
        yield f"{field(path)} must be {_any_of(rules, branches)}"
    elif wrong := rules.mistagged(candidates[0], value):
        tag = next(iter(wrong))
        tags = [found[tag] for branch in branches if tag in (found := rules.mistagged(branch, value))]
        yield f"{field((*path, tag))} must be {_any_of(rules, tags)}"
    else:
        yield from problems(rules, candidates[0], value, path)


def _any_of(rules: Rules, branches: list[Schema]) -> str:
    return " or ".join(dict.fromkeys(_expected(rules, branch) for branch in branches))


def _expected(rules: Rules, schema: Schema) -> str:
    schema = rules.resolve(schema)
    if isinstance(schema, bool):
        return "anything" if schema else "left out"
    words = []
    if "const" in schema:
        words.append(_json(schema["const"]))
    elif "enum" in schema:
        words.append(f"one of {_json(schema['enum'])}")
    if "type" in schema and (not words or not all(rules.accepts(schema, v) for v in schema.get("enum", ()))):
        kinds = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        words.append(" or ".join(_TYPES.get(kind, f"a {kind}") for kind in kinds))
    words += [_any_of(rules, schema[union]) for union in ("anyOf", "oneOf") if union in schema]
    words += [text.format(_json(schema[word])) for word, text in _LIMITS.items() if word in schema]
    if schema.get("uniqueItems"):
        words.append("with no item twice")
    if schema.get("required"):
        words.append(f"with the fields {_json(schema['required'])}")
    if quoted := {word: schema[word] for word in _QUOTED if word in schema}:
        words.append(f"valid under {_json(quoted)}")
    return ", ".join(words) or "as the tool's schema says"


def _json(value: Any) -> str:
    return clip(json.dumps(value, ensure_ascii=False), 160)
