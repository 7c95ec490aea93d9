"""Rewrite a schema into one dialect: 2020-12, with every reference of the form `#/$defs/name`."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = Any  # an object or a boolean

DEFS = "#/$defs/"
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})

_ONE = {"items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"}
_ONE |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
# `discriminator` is a hint whose mapping holds references that would go stale.
_DROPPED = {"$schema", "$id", "$anchor", "$dynamicAnchor", "$defs", "definitions", "discriminator"}
_DRAFTS = re.compile(r"https?://json-schema\.org/(draft-0[67]/|draft/(2019-09|2020-12)/)?schema#?")


def rebuild(schema: dict[str, Any], change: Callable[[Schema, str, Any], Schema]) -> dict[str, Any]:
    """Copy a schema, passing each direct subschema through `change(subschema, keyword, name or index)`."""
    copy = dict(schema)
    for keyword, held in schema.items():
        if keyword in _LIST and isinstance(held, list):
            copy[keyword] = [change(sub, keyword, index) for index, sub in enumerate(held)]
        elif keyword in _NAMED and isinstance(held, dict):
            copy[keyword] = {name: change(sub, keyword, name) for name, sub in held.items()}
        elif keyword in _ONE:
            copy[keyword] = change(held, keyword, None)
    return copy


def children(schema: Schema) -> list[tuple[Schema, str, Any]]:
    """The direct subschemas, each with its keyword and its name or index."""
    found: list[tuple[Schema, str, Any]] = []
    if isinstance(schema, dict):
        rebuild(schema, lambda sub, keyword, key: found.append((sub, keyword, key)))
    return found


def descend(schema: Schema) -> Iterator[dict[str, Any]]:
    """Every object schema in a document."""
    if isinstance(schema, dict):
        yield schema
        for sub, _, _ in children(schema):
            yield from descend(sub)


def free_name(wanted: str, taken: dict[str, Any]) -> str:
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def standardize(document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Schema]]:
    """The root and the definitions that it reaches. They share nothing with `document`."""
    try:
        document = json.loads(json.dumps(document, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The schema is not plain JSON: {error}.") from None
    rewriter = _Rewriter(document)
    return rewriter.rewrite(document), rewriter.defs


class _Rewriter:
    def __init__(self, document: dict[str, Any]) -> None:
        draft = str(document.get("$schema", ""))
        if draft and not _DRAFTS.fullmatch(draft):
            raise ValueError(f"The $schema {draft!r} is not supported: use JSON Schema 2020-12 or draft-07.")
        self.defs: dict[str, Schema] = {}
        self._ref_stands_alone = "draft-0" in draft
        self._names: dict[int, str] = {}
        self._bases: dict[int, str] = {}
        self._addresses: dict[str, Schema] = {"": document}
        self._index(document, "")

    def _index(self, schema: Schema, base: str) -> None:
        if not isinstance(schema, dict):
            return
        if isinstance(schema.get("$id"), str):
            base, anchor = _locate(base, schema["$id"])
            self._addresses[f"{base}#{anchor}" if anchor else base] = schema
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in schema:
                self._addresses[f"{base}#{schema[keyword]}"] = schema
        self._bases[id(schema)] = base
        for sub, _, _ in children(schema):
            self._index(sub, base)

    def rewrite(self, schema: Schema) -> Schema:
        if not isinstance(schema, dict):
            return schema
        if unsupported := schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise ValueError(f"{min(unsupported)} is not supported: use $ref.")
        kept = {keyword: held for keyword, held in schema.items() if keyword not in _DROPPED}
        if "$ref" in kept:
            if self._ref_stands_alone:
                kept = {keyword: held for keyword, held in kept.items() if keyword in ANNOTATIONS}
            kept["$ref"] = DEFS + self._define(str(schema["$ref"]), self._bases.get(id(schema), ""))
        return _upgrade(rebuild(kept, lambda sub, *_: self.rewrite(sub)))

    def _define(self, ref: str, base: str) -> str:
        address, fragment = _locate(base, ref)
        if address not in self._addresses:
            raise ValueError(f"The $ref {ref!r} is remote and is never fetched: copy it into $defs.")
        anchor, *steps = unquote(fragment).split("/")
        try:
            target = self._addresses[f"{address}#{anchor}" if anchor else address]
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except LookupError, TypeError, ValueError:
            raise ValueError(f"The $ref {ref!r} points at nothing.") from None
        if id(target) not in self._names:
            wanted = re.sub(r"[^A-Za-z0-9_.-]", "_", steps[-1] if steps else anchor) or "Root"
            name = self._names[id(target)] = free_name(wanted, self.defs)
            self.defs[name] = True  # holds the name while a recursive target is rewritten
            self.defs[name] = self.rewrite(target)
        return self._names[id(target)]


def _locate(base: str, ref: str) -> tuple[str, str]:
    address, fragment = urldefrag(ref)
    return urljoin(base, address), fragment


def _upgrade(schema: dict[str, Any]) -> dict[str, Any]:
    """Respell draft-07's keywords."""
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if rest is not None:
            schema["items"] = rest
    if isinstance(schema.get("dependencies"), dict):
        for name, needs in schema.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            schema.setdefault(keyword, {})[name] = needs
    # Many generators wrap a lone reference in allOf to describe it.
    match schema.get("allOf"):
        case [dict() as only] if only.keys() == {"$ref"} and "$ref" not in schema:
            del schema["allOf"]
            schema.update(only)
    return schema
