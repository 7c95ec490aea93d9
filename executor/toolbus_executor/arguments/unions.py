"""Recursive unions in bounded time.

pydantic reads a whole subtree under each member of a union, even one whose tag is wrong. So each level of a
filter such as `And | Or | Equals` would double the time, and the errors that are kept.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic_core import core_schema, to_json

from ..cores import Node, extras_of, nodes, rewritten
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


class Steering:
    """Sends each object to the one member that it can be. Where several fit, it limits the rereading."""

    # Even a validator that sees the input first: arguments have passed the listed schema, which ignores it.
    _wrappers: tuple[str, ...] = ("definition-ref", "function-after", "function-before", "function-wrap")
    _tags: tuple[str, ...] = ("literal", "enum")

    def __init__(self, schema: Any) -> None:
        self._left = 0
        self._given = schema
        self.schema = rewritten(schema, self._steered)

    def begin(self, size: int) -> None:
        self._left = _REREADINGS * size + _SPARE_BYTES

    @cached_property
    def _named(self) -> dict[str, Node]:
        return {node["ref"]: node for node in nodes(self._given) if "ref" in node}

    @cached_property
    def _leads_to(self) -> dict[str, set[str]]:
        return {ref: _refs(node) for ref, node in self._named.items()}

    def _steered(self, node: Node) -> Any:
        if node["type"] != "union":
            return node
        members = [choice[0] if type(choice) is tuple else choice for choice in node["choices"]]
        deep = [member for member in members if any(map(self._recurs, _refs(member)))]
        objects = [member for member in deep if member["type"] not in _ARRAYS]
        if len(objects) < 2 and len(deep) - len(objects) < 2:
            return node
        outlines = {f"{LABEL}{at}": self._outline(member) for at, member in enumerate(members)}
        known = {label: outline for label, outline in outlines.items() if outline}
        opaque = not all(map(self._outline, objects))  # such a member rereads even what fits another
        ref = node.pop("ref", None)
        choices: dict[str, Any] = {LABEL: node}
        for label in known:
            kept = [m for own, m in zip(outlines, members, strict=True) if own == label or own not in known]
            choices[label] = node | {"choices": kept}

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

    def _recurs(self, ref: str) -> bool:
        reached: set[str] = set()
        due = self._leads_to[ref]
        while due:
            reached |= due
            due = {further for each in due for further in self._leads_to[each]} - reached
        return ref in reached

    def _outline(self, member: Node) -> _Outline | None:
        """None if it is no class."""
        member = self._bare(member)
        fields = self._bare(member.get("schema", member)).get("fields") if extras_of(member) else None
        if fields is None:
            return None
        by_name = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
        outline = _Outline(set(by_name), extras_of(member) == "forbid", set(), {})
        for name, field in by_name.items():
            key, schema = field.get("validation_alias", name), field["schema"]
            if type(key) is not str:
                outline.known.update(path[0] if type(path) is list else path for path in key)
                continue
            outline.known.add(key)
            if schema["type"] != "default" and field.get("required", True) and key == name:
                outline.required.add(key)
            schema = self._bare(schema["schema"] if schema["type"] == "default" else schema)
            if schema["type"] in self._tags:
                outline.constants[key] = schema.get("expected") or [each.value for each in schema["members"]]
        return outline

    def _bare(self, node: Node) -> Node:
        while node["type"] in self._wrappers:
            node = self._named[node["schema_ref"]] if "schema_ref" in node else node["schema"]
        return node


class ResultSteering(Steering):
    """A result may have more fields than it declares, and is never refused. So only its tags steer it."""

    _wrappers = ("definition-ref", "function-after")
    _tags = ("literal",)  # an enum may take more than its members

    def _outline(self, member: Node) -> _Outline | None:
        outline = super()._outline(member)
        return outline and _Outline(set(), False, set(), outline.constants)

    def _reread(self, value: Any) -> None:
        pass


def _nests(value: Any) -> bool:
    held = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(type(part) in (dict, list) for part in held)


def _refs(schema: Node) -> set[str]:
    return {node["schema_ref"] for node in nodes(schema) if "schema_ref" in node}
