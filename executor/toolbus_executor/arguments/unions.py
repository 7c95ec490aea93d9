"""Recursive unions in bounded time.

pydantic reads a whole subtree under each member of a union, even one whose tag is wrong. So each level of a
filter such as `And | Or | Equals` would double the time, and the errors that are kept.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from typing import Any

from pydantic_core import PydanticCustomError, SchemaValidator, core_schema, to_json

from ..cores import Node, by_ref, extras_of, nodes, rewritten
from .refusal import invalid

LABEL = "\0"  # starts a member's name in an error's location, where it must not pass for a key
_ARRAYS = ("list", "tuple", "set", "frozenset")
_REREADINGS, _SPARE_BYTES, _VISIT_BYTES = 8, 300_000, 100
_AMBIGUOUS = "their nested objects fit too many types; give each the field that says which it is"


@dataclass(frozen=True)
class _Outline:
    """What rules a member out at one look."""

    known: set[str]
    closed: bool
    required: set[str]
    constants: dict[str, list[Any]]

    def admits(self, value: dict[str, Any]) -> bool:
        if not self.required <= value.keys() or (self.closed and not value.keys() <= self.known):
            return False
        return all(value[key] in allowed for key, allowed in self.constants.items() if key in value)


class _Unions:
    """Finds the unions in which several members lead back into the schema, and has `_bounded` change them."""

    _wrappers: tuple[str, ...] = ("definition-ref", "function-after")

    def __init__(self, schema: Any) -> None:
        self._given = schema
        self.schema = rewritten(schema, self._changed)

    def _bounded(self, union: Node, members: list[Node], objects: list[Node]) -> Any:
        raise NotImplementedError

    @cached_property
    def _named(self) -> dict[str, Node]:
        return by_ref(self._given)

    @cached_property
    def _leads_to(self) -> dict[str, set[str]]:
        return {ref: _refs(node) for ref, node in self._named.items()}

    def _changed(self, node: Node) -> Any:
        if node["type"] != "union":
            return node
        members = [choice[0] if type(choice) is tuple else choice for choice in node["choices"]]
        deep = [member for member in members if any(map(self._recurs, _refs(member)))]
        objects = [member for member in deep if member["type"] not in _ARRAYS]
        if len(objects) < 2 and len(deep) - len(objects) < 2:
            return node
        return self._bounded(node, members, objects)

    def _recurs(self, ref: str) -> bool:
        reached: set[str] = set()
        due = self._leads_to[ref]
        while due:
            reached |= due
            due = {further for each in due for further in self._leads_to[each]} - reached
        return ref in reached

    def _fields(self, member: Node) -> dict[str, Node] | None:
        """By name. None if it is no class."""
        member = self._bare(member)
        fields = self._bare(member.get("schema", member)).get("fields") if extras_of(member) else None
        return {field["name"]: field for field in fields} if isinstance(fields, list) else fields

    def _tags(self, fields: dict[str, Node]) -> dict[str, Node]:
        """The schemas of the fields that take fixed values, by their keys."""
        tags = {}
        for name, field in fields.items():
            key, schema = field.get("validation_alias", name), field["schema"]
            if schema["type"] == "default" and schema.get("on_error", "raise") == "raise":
                schema = schema["schema"]
            if type(key) is str and (schema := self._bare(schema))["type"] in ("literal", "enum"):
                tags[key] = schema
        return tags

    def _bare(self, node: Node) -> Node:
        while node["type"] in self._wrappers:
            node = self._named[node["schema_ref"]] if "schema_ref" in node else node["schema"]
        return node


class Steering(_Unions):
    """Sends each object to the one member that it can be. Where several fit, it limits the rereading."""

    # Even a validator that sees the input first: arguments have passed the listed schema, which ignores it.
    _wrappers = (*_Unions._wrappers, "function-before", "function-wrap")
    _left = 0

    def begin(self, size: int) -> None:
        self._left = _REREADINGS * size + _SPARE_BYTES

    def _bounded(self, union: Node, members: list[Node], objects: list[Node]) -> Any:
        outlines = {f"{LABEL}{at}": self._outline(member) for at, member in enumerate(members)}
        known = {label: outline for label, outline in outlines.items() if outline}
        opaque = not all(map(self._outline, objects))  # such a member rereads even what fits another
        ref = union.pop("ref", None)
        choices: dict[str, Any] = {LABEL: union}
        for label in known:
            kept = [m for own, m in zip(outlines, members, strict=True) if own == label or own not in known]
            choices[label] = union | {"choices": kept}

        def pick(value: Any) -> str:
            fitting = [label for label, own in known.items() if type(value) is dict and own.admits(value)]
            if opaque or len(fitting) != 1:
                self._reread(value)
            return fitting[0] if len(fitting) == 1 else LABEL

        return core_schema.tagged_union_schema(choices, pick, ref=ref)

    def _reread(self, value: Any) -> None:
        if _nests(value):
            self._left -= len(to_json(value, serialize_unknown=True)) + _VISIT_BYTES
            if self._left < 0:
                raise invalid(_AMBIGUOUS)

    def _outline(self, member: Node) -> _Outline | None:
        if (fields := self._fields(member)) is None:
            return None
        tags = self._tags(fields).items()
        constants = {key: [*map(as_json, tag.get("expected") or tag["members"])] for key, tag in tags}
        outline = _Outline(set(fields), extras_of(self._bare(member)) == "forbid", set(), constants)
        for name, field in fields.items():
            key = field.get("validation_alias", name)
            if type(key) is not str:
                outline.known.update(path[0] if type(path) is list else path for path in key)
                continue
            outline.known.add(key)
            if field["schema"]["type"] != "default" and field.get("required", True) and key == name:
                outline.required.add(key)
        return outline


class TagsFirst(_Unions):
    """A result may be any object, with more fields than it declares. So only a tag rules a member out."""

    _wrappers = (*_Unions._wrappers, "nullable")

    def _bounded(self, union: Node, members: list[Node], objects: list[Node]) -> Any:
        return union | {"choices": [self._guarded(m) if m in objects else m for m in members]}

    def _guarded(self, member: Node) -> Any:
        tags = self._tags(self._fields(member) or {})
        checks = [(key, SchemaValidator(tag).isinstance_python) for key, tag in tags.items()]
        bare = self._bare(member)
        if not checks or bare.get("custom_init") or bare.get("config", {}).get("validate_by_alias") is False:
            return member  # its tag may come from elsewhere
        cls = bare.get("cls")

        def check(value: Any) -> Any:
            if cls not in type(value).__mro__:
                read = value.get if isinstance(value, Mapping) else partial(getattr, value)
                for key, fits in checks:
                    if (tag := read(key, None)) is not None and not fits(tag):
                        raise PydanticCustomError("wrong_tag", "It is another member of the union.")
            return value

        label = getattr(cls, "__name__", "dict")
        return core_schema.no_info_before_validator_function(check, member), label


def as_json(constant: Any) -> Any:
    return constant.value if isinstance(constant, Enum) else constant


def _nests(value: Any) -> bool:
    held = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(type(part) in (dict, list) for part in held)


def _refs(schema: Node) -> set[str]:
    return {node["schema_ref"] for node in nodes(schema) if "schema_ref" in node}
