"""Changed copies of pydantic's core schemas, which leave the author's classes as they are."""

from collections.abc import Callable
from typing import Any

Node = dict[str, Any]


def rewritten(schema: Any, change: Callable[[Node], Any]) -> Any:
    """With each node changed, the innermost first."""
    if type(schema) in (list, tuple):
        return type(schema)(rewritten(part, change) for part in schema)
    if type(schema) is not dict:
        return schema
    if not isinstance(schema.get("type"), str):  # fields by name, or choices by tag
        return {key: rewritten(part, change) for key, part in schema.items()}
    data = ("default", "metadata")
    return change({key: part if key in data else rewritten(part, change) for key, part in schema.items()})


def nodes(schema: Any) -> list[Node]:
    found: list[Node] = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    rewritten(schema, note)
    return found


def by_ref(schema: Any) -> dict[str, Node]:
    """What each reference leads to."""
    return {node["ref"]: node for node in nodes(schema) if "ref" in node}


def classes_below(schema: Any, starts: Callable[[Node], bool]) -> set[Any]:
    """The classes in and beneath the nodes that `starts` picks, also through references."""
    unvisited = by_ref(schema)
    due, found = list(filter(starts, nodes(schema))), set()
    while due:
        for node in nodes(due.pop()):
            found.add(node.get("cls"))
            if node.get("schema_ref") in unvisited:
                due.append(unvisited.pop(node["schema_ref"]))
    return found


def extras_of(node: Node) -> str | None:
    """What a node that stands for a class does with unknown fields. None for any other node."""
    if node["type"] not in ("model", "dataclass", "typed-dict"):
        return None
    return str(node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior", "ignore"))


def with_extras(node: Node, behaviour: str) -> Node:
    config = node.get("config", {}) | {"extra_fields_behavior": behaviour}
    return node | {"config": config, "extra_behavior": behaviour}
