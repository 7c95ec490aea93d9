"""Printing data: a table for people, or JSON for scripts. Users' text stays text in both."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from toolbus_schemas.text import visible

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_BEYOND_ASCII = re.compile(r"[^\n -~]")


def show(
    rows: Sequence[Mapping[str, Any]],
    as_json: bool,
    columns: Sequence[str] = (),
    empty: str = "None.",
    limit: int = 80,
) -> None:
    """A table has `columns`, or else all, and cuts a cell at `limit`; JSON always has everything."""
    if as_json:
        print(json.dumps(rows, default=str))
    elif not rows:
        say(empty)
    else:
        names = columns or list(rows[0])
        heads = [name.upper().replace("_", " ") for name in names]
        lines = [heads, *([cell(row[name], limit) for name in names] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            say("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


def show_one(fields: Mapping[str, Any], as_json: bool) -> None:
    """Every field, whole."""
    if as_json:
        print(json.dumps(fields, default=str))
        return
    width = max(map(len, fields))
    for name, value in fields.items():
        say(f"{name:<{width}}  {cell(value, 0)}".rstrip())


def say(line: str) -> None:
    """Print, with escapes for what the locale cannot write."""
    print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def note(message: str) -> None:
    """For the person at the terminal, and out of a pipe's way."""
    print(visible(message, 0), file=sys.stderr, flush=True)


def cell(value: Any, limit: int = 80) -> str:
    if isinstance(value, dict | list):
        return visible(json_text(value), limit)
    return visible("" if value is None else str(value), limit)


def json_text(value: Any, indent: int | None = None) -> str:
    """Exact JSON, in which every character can be seen."""
    return _BEYOND_ASCII.sub(
        lambda char: char[0] if visible(char[0]) == char[0] else json.dumps(char[0])[1:-1],
        json.dumps(value, ensure_ascii=sys.stdout.encoding.lower() != "utf-8", indent=indent),
    )


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
