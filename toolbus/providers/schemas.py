"""Forms of a tool's schema for APIs with no strict mode, or tools that do not fit it.

The input is a catalog's schema: closed, 2020-12, every reference of the form `#/$defs/name`. A form may be
looser than that, never tighter, since the executor enforces the original.
"""

import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

Schema = Any  # an object or a boolean

DEFS = "#/$defs/"
_SILENT = {"title", "description", "$comment", "$defs"}
_NOT_AT_ROOT = {"$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const", "if", "then", "else"}
_GEMINI = {"$defs", "$ref", "type", "format", "description", "enum", "anyOf", "minimum", "maximum"}
_GEMINI |= {"items", "prefixItems", "minItems", "maxItems", "properties", "additionalProperties", "required"}


def keep(schema: dict[str, Any], keywords: Collection[str]) -> dict[str, Any]:
    """Keep these keywords and the description, and tell the rest in the description."""
    kept = {word: held for word, held in schema.items() if word in keywords}
    told = ", ".join(
        f"{word}: {json.dumps(held, ensure_ascii=False, separators=(',', ':'))}"
        for word, held in schema.items()
        if word not in keywords and word not in _SILENT and (word, held) != ("default", None)
    )
    if description := f"{schema.get('description', '')} {f'({told})' if told else ''}".strip():
        kept["description"] = description
    return kept


def respelled(schema: dict[str, Any]) -> dict[str, Any]:
    """With the two keywords that have a more widely known near equal."""
    schema = dict(schema)
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    return schema


def is_plain_object(root: dict[str, Any]) -> bool:
    return _NOT_AT_ROOT.isdisjoint(root)


def loose(root: dict[str, Any]) -> dict[str, Any]:
    """The whole schema, but for what APIs refuse even outside strict mode."""
    form: dict[str, Any] = _everywhere(_plain_root(root), _with_items)
    return form


def for_gemini(root: dict[str, Any]) -> dict[str, Any]:
    form: dict[str, Any] = _everywhere(_plain_root(root), _gemini_node)
    return form


def _with_items(schema: dict[str, Any]) -> dict[str, Any]:
    return {**schema, "items": schema.get("items", {})} if "array" in schema.get("type", ()) else schema


def _gemini_node(schema: dict[str, Any]) -> dict[str, Any]:
    schema = respelled(_with_items(schema))
    taken = set(_GEMINI)
    if not all(type(value) in (str, int, float) for value in schema.get("enum", ())):
        taken.remove("enum")
    if "patternProperties" in schema:  # without the patterns, this would refuse the fields they allow
        taken.remove("additionalProperties")
    node = keep(schema, taken)
    if "$ref" in node and len(node) > 1 and "anyOf" not in node:  # a reference must stand alone
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _everywhere(schema: Schema, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Schema:
    if not isinstance(schema, dict):
        return schema
    node = dict(change(schema))
    for word in node.keys() & {"properties", "patternProperties", "$defs"}:
        node[word] = {name: _everywhere(sub, change) for name, sub in node[word].items()}
    for word in node.keys() & {"anyOf", "oneOf", "allOf", "prefixItems"}:
        node[word] = [_everywhere(sub, change) for sub in node[word]]
    for word in node.keys() & {"items", "additionalProperties"}:
        node[word] = _everywhere(node[word], change)
    return node


def _plain_root(root: dict[str, Any]) -> dict[str, Any]:
    """APIs want one object at the root, so a composed one lists the fields of all its parts."""
    if is_plain_object(root):
        return root
    forms: dict[str, list[Schema]] = {}
    required: dict[str, None] = {}
    for part, always in _parts(root, root.get("$defs", {}), always=True):
        required |= dict.fromkeys(part.get("required", ()) if always else ())
        for name, sub in part.get("properties", {}).items():
            known = forms.setdefault(name, [])
            if sub and sub not in known:
                known.append(sub)
    fields = {name: {"anyOf": subs} if subs[1:] else next(iter(subs), {}) for name, subs in forms.items()}
    return keep(root, root.keys() - _NOT_AT_ROOT) | {"properties": fields, "required": list(required)}


def _parts(schema: Schema, defs: dict[str, Schema], *, always: bool) -> Iterator[tuple[dict[str, Any], bool]]:
    if not isinstance(schema, dict):
        return
    yield schema, always
    if "$ref" in schema:
        yield from _parts(defs[schema["$ref"].removeprefix(DEFS)], defs, always=always)
    for sub in schema.get("allOf", ()):
        yield from _parts(sub, defs, always=always)
    for sub in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("then"), schema.get("else")):
        yield from _parts(sub, defs, always=False)
