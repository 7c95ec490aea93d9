"""Printing data: a table for people, or JSON for scripts. Users' text stays text in both."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from toolbus_schemas.text import visible

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def show(
    rows: Sequence[Mapping[str, Any]], as_json: bool, columns: Sequence[str] = (), empty: str = "None."
) -> None:
    """A table has `columns`, or else all; JSON always has all."""
    if as_json:
        print(json.dumps(rows, default=str))
    elif not rows:
        print(empty)
    else:
        names = columns or list(rows[0])
        lines = [[name.upper() for name in names], *([cell(row[name]) for name in names] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


def show_one(fields: Mapping[str, Any], as_json: bool) -> None:
    """Every field, whole."""
    if as_json:
        print(json.dumps(fields, default=str))
        return
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:<{width}}  {cell(value, 0)}".rstrip())


def cell(value: Any, limit: int = 80) -> str:
    structured = isinstance(value, dict | list)
    return visible(
        json.dumps(value, ensure_ascii=False) if structured else "" if value is None else str(value), limit
    )
