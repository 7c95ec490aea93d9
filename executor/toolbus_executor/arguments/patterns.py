"""How a schema's rules for strings are restated for the validator.

Patterns run on a linear-time engine: a backtracking one takes most of a minute on one bad string.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import jsonschema_rs

from .dialect import Schema, descend, rebuild

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_NUMBER = r"^[+-]?[0-9.]+([eE][+-]?[0-9]+)?$"


def has_wide_pattern(schema: Schema) -> bool:
    """Over all of Unicode, as in a model, `\\w{1,64}` compiles to megabytes."""
    return any(re.search(r"\\[wWpP]", part.get("pattern", "")) for part in descend(schema))


class SharedPattern:
    """A model's `pattern` keyword, compiled once for all tools. Each check costs a call into Python."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._matches = _matcher(value)

    def validate(self, instance: Any) -> None:
        if type(instance) is str and not self._matches(instance):
            raise ValueError


@cache
def _matcher(pattern: str) -> Callable[[Any], bool]:
    options = jsonschema_rs.RegexOptions(syntax="engine")
    return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=options).is_valid


def without_lookahead(schema: Schema) -> Schema:
    """Restate `^(?!a)(?=b)c`, the usual form of e-mail and password rules, as three plain patterns."""
    if not isinstance(schema, dict):
        return schema
    plain = rebuild(schema, lambda sub, *_: without_lookahead(sub))
    rest, conditions = plain.get("pattern", ""), []
    while rest.startswith(("^(?=", "^(?!")) and (end := _end_of_first_group(rest)):
        condition = {"type": "string", "pattern": f"^(?:{rest[4 : end - 1]})"}
        conditions.append({"not": condition} if rest[3] == "!" else {"pattern": condition["pattern"]})
        rest = "^" + rest[end:]
    if conditions:
        plain |= {"pattern": rest, "allOf": [*plain.get("allOf", ()), *conditions]}
    return plain


def without_timestamps(schema: Schema) -> Schema:
    """Refuse a date of digits alone: pydantic would read "20270102" as seconds since 1970."""
    if not isinstance(schema, dict):
        return schema
    checked = rebuild(schema, lambda sub, *_: without_timestamps(sub))
    if checked.get("format") in ("date", "date-time"):
        checked["allOf"] = [*checked.get("allOf", ()), {"not": {"type": "string", "pattern": _NUMBER}}]
    return checked


def _end_of_first_group(pattern: str) -> int | None:
    """None when the group does not hold for the whole pattern: it is repeated, or one side of a `|`."""
    depth, end = 0, None
    for token in _TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":
            return None
        if depth == 0 and token[0] == ")":
            end = end or token.end()
    return None if pattern[end:].startswith(("?", "*", "+", "{")) else end
