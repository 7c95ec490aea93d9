"""A closed schema, compiled, and the ways to follow it beside a value."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import jsonschema_rs

from .closing import parts
from .dialect import DEFS, Schema, descend
from .patterns import SharedPattern, has_wide_pattern, without_lookahead, without_timestamps
from .refusal import MAX_PROBLEMS, clip

_KINDS: dict[type, str] = {dict: "object", list: "array"}
_NO_REGEX = (
    "it is no regex, or none that runs in linear time: no backreferences, and lookahead only right after ^"
)
_LONG = 32  # members, from which it pays to notice early that a value fails


def check_wellformed(document: dict[str, Any]) -> None:
    try:
        jsonschema_rs.meta.validate(document)
    except jsonschema_rs.ValidationError as error:
        raise _bad_schema(error) from None


def _bad_schema(error: jsonschema_rs.ValidationError) -> ValueError:
    place = "/".join(map(str, error.instance_path or error.schema_path))
    cause = _NO_REGEX if 'is not a "regex"' in error.message else clip(error.message, 300)
    return ValueError(f"The schema is not valid at #/{place}: {cause}.")


def _tags(schema: Schema) -> Iterator[tuple[str, Schema, Any]]:
    """The name, schema and value of each field that can have only one value."""
    for name, sub in schema.get("properties", {}).items() if isinstance(schema, dict) else ():
        if isinstance(sub, dict) and ("const" in sub or len(sub.get("enum", ())) == 1):
            yield name, sub, sub["const"] if "const" in sub else sub["enum"][0]


class Rules:
    def __init__(self, document: dict[str, Any], *, for_model: bool) -> None:
        self._for_model = for_model
        self._keywords: dict[str, Any] = (
            {"pattern": SharedPattern} if for_model and has_wide_pattern(document) else {}
        )
        self.root = document
        self.defs: dict[str, Schema] = document.get("$defs", {})
        self._validators: dict[int, jsonschema_rs.Validator] = {}
        self._tagged: dict[int, tuple[str, dict[str, list[Schema]]]] = {}
        self._shapes: dict[tuple[int, str], list[tuple[int, Any, set[str], bool]]] = {}
        self._patterns: dict[str, Schema] = {}
        self._plain_defs = {name: self._restate(sub) for name, sub in self.defs.items()}
        try:
            self.valid = self._compile(document).is_valid
        except jsonschema_rs.ValidationError as error:
            raise _bad_schema(error) from None

    def _restate(self, schema: Schema) -> Schema:
        return without_lookahead(without_timestamps(schema) if self._for_model else schema)

    def _compile(self, schema: dict[str, Any]) -> jsonschema_rs.Validator:
        plain = self._restate({**schema, "$defs": {}})
        validator = self._validators[id(schema)] = jsonschema_rs.Draft202012Validator(
            plain | {"$defs": self._plain_defs if schema is self.root else self._reached(plain)},
            # pydantic's patterns are not ECMAScript's: there, \w takes "ë".
            pattern_options=jsonschema_rs.RegexOptions(syntax="engine" if self._for_model else "ecma262"),
            keywords=self._keywords,
            offline=True,
        )
        return validator

    def _reached(self, schema: Schema) -> dict[str, Schema]:
        """The definitions that a schema needs. With all of them, a large union would take seconds."""
        reached: dict[str, Schema] = {}
        unread = [schema]
        while unread:
            names = {part["$ref"].removeprefix(DEFS) for part in descend(unread.pop()) if "$ref" in part}
            for name in names - reached.keys():
                reached[name] = self._plain_defs[name]
                unread.append(reached[name])
        return reached

    def accepts(self, schema: Schema, value: Any) -> bool:
        """`schema` is a part of the document, compiled when first asked about."""
        if isinstance(schema, bool):
            return schema
        return (self._validators.get(id(schema)) or self._compile(schema)).is_valid(value)

    def resolve(self, schema: Schema) -> Schema:
        while isinstance(schema, dict) and "$ref" in schema:
            schema = self.defs[schema["$ref"].removeprefix(DEFS)]
        return schema

    def binding(self, schema: dict[str, Any], value: Any) -> Iterator[Schema]:
        """The other schemas that this very value must satisfy, unions aside."""
        if "$ref" in schema:
            yield self.defs[schema["$ref"].removeprefix(DEFS)]
        yield from schema.get("allOf", ())
        if "if" in schema:
            yield schema.get("then" if self.accepts(schema["if"], value) else "else", True)
        if "dependentSchemas" in schema and type(value) is dict:
            yield from (sub for name, sub in schema["dependentSchemas"].items() if name in value)

    def members(self, schema: dict[str, Any], value: Any) -> Iterator[tuple[Any, Schema]]:
        """Each key or index of a value, with a schema that it must satisfy."""
        if type(value) is list:
            first, rest = schema.get("prefixItems", ()), schema.get("items", True)
            for index in range(len(value)):
                yield index, first[index] if index < len(first) else rest
        elif type(value) is dict:
            declared = schema.get("properties", {})
            for key in value:
                found = [declared[key]] if key in declared else []
                for pattern, sub in schema.get("patternProperties", {}).items():
                    if self.accepts(self._patterns.setdefault(pattern, {"pattern": pattern}), key):
                        found.append(sub)
                for sub in found or [schema.get("additionalProperties", True)]:
                    yield key, sub

    def mistagged(self, branch: Schema, value: Any) -> dict[str, Schema]:
        """The fields of constant value by which an object says that it is not this branch of a union."""
        if type(value) is not dict:
            return {}
        return {
            name: sub
            for name, sub, _ in _tags(self.resolve(branch))
            if value.get(name) is not None and not self.accepts(sub, value[name])
        }

    def narrowed(self, branches: list[Schema], value: Any) -> list[Schema]:
        """A union without the branches that the object's tag rules out, if it is the tag of any."""
        if id(branches) not in self._tagged:
            self._tagged[id(branches)] = self._by_tag(branches)
        field, by_tag = self._tagged[id(branches)]
        tag = value.get(field) if type(value) is dict else None
        return by_tag.get(tag, branches) if type(tag) is str else branches

    def _by_tag(self, branches: list[Schema]) -> tuple[str, dict[str, list[Schema]]]:
        constants = [
            {name: tag for name, _, tag in _tags(self.resolve(branch)) if type(tag) is str}
            for branch in branches
        ]
        values = Counter(name for name, _ in {pair for own in constants for pair in own.items()})
        field = max(sorted(values), key=values.__getitem__, default="")
        pairs = [(branch, own.get(field)) for branch, own in zip(branches, constants, strict=True)]
        tags = {tag for _, tag in pairs if tag is not None}
        return field, {tag: [branch for branch, own in pairs if own in (tag, None)] for tag in tags}

    def candidates(self, branches: list[Schema], value: Any) -> list[Schema]:
        """The branches of a union that an object or array may have been meant for, likeliest first."""
        if not (kind := _KINDS.get(type(value))):
            return []
        if (id(branches), kind) not in self._shapes:
            self._shapes[id(branches), kind] = [
                (index, target.get("properties"), set(target.get("required", ())), any(_tags(target)))
                for index, target in enumerate(map(self.resolve, branches))
                if isinstance(target, dict) and kind in target.get("type", kind)
            ]
        keys, ranked = set(value if kind == "object" else ()), []
        for index, declared, required, tagged in self._shapes[id(branches), kind]:
            misfits = len(required - keys) + (0 if declared is None else len(keys.difference(declared)))
            ranked.append((tagged and bool(self.mistagged(branches[index], value)), misfits, index))
        return [branches[index] for _, _, index in sorted(ranked)]

    def wants_integer(self, schema: Schema) -> bool:
        kinds = str([part.get("type") for part in parts(schema, self.defs)])
        return "integer" in kinds and "number" not in kinds


class Fitting:
    """The rules of reading that depend on the field.

    A null that stands for an optional field is dropped, and `1e30` for an integer becomes one.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        # Without this, a recursive union would be tried once for every path through it.
        self._done: dict[tuple[int, int], tuple[Any, Any]] = {}

    def fit(self, schema: Schema, value: Any) -> Any:
        """A changed copy, or the same object if nothing changes."""
        if type(value) is float and value.is_integer() and self._rules.wants_integer(schema):
            return int(Decimal(repr(value)))
        if type(value) not in _KINDS or not value or isinstance(schema, bool):
            return value
        key = (id(schema), id(value))
        if key not in self._done:
            fitted = self._fit_members(schema, value)
            for sub in self._rules.binding(schema, fitted):
                fitted = self.fit(sub, fitted)
            for union in ("anyOf", "oneOf"):
                if union in schema:
                    fitted = self._fit_union(schema[union], fitted)
            self._done[key] = (fitted, value)  # holding the value keeps its id from being reused
        return self._done[key][0]

    def _fit_members(self, schema: dict[str, Any], value: Any) -> Any:
        fitted, failures = value, 0
        for key, sub in self._rules.members(schema, value):
            item = value[key]
            if item is None:
                optional = key in schema.get("properties", ()) and key not in schema.get("required", ())
                if optional and not self._rules.accepts(sub, None):
                    fitted = value.copy() if fitted is value else fitted
                    fitted.pop(key, None)
            elif (changed := self.fit(sub, item)) is not item:
                fitted = value.copy() if fitted is value else fitted
                fitted[key] = changed
            if type(item) in _KINDS and len(value) > _LONG:
                failures += not self._rules.accepts(sub, changed)
                if failures == MAX_PROBLEMS:
                    break
        return fitted

    def _fit_union(self, branches: list[Schema], value: Any) -> Any:
        accepts, branches = self._rules.accepts, self._rules.narrowed(branches, value)
        # A branch that takes the nulls as they are means them.
        tries = [branch for branch in branches if accepts(branch, value)]
        tries = tries or self._rules.candidates(branches, value)
        for branch in tries:
            if accepts(branch, fitted := self.fit(branch, value)):
                return fitted
        return self.fit(tries[0], value) if tries else value
