"""Tables for the terminal, and JSON for the record."""

import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import orjson
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.rig import OUT
from benchmarks.stats import Figure, number

_VERDICTS = {True: "met", False: "MISSED", None: ""}


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    shown = Table(*heads, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        shown.add_row(*row)
    lines = Console(width=200, markup=False).render_lines(shown, pad=False)
    print("\n".join("".join(part.text for part in line).rstrip() for line in lines), flush=True)


def show(title: str, figures: Sequence[Figure]) -> None:
    rows = [
        (
            figure.name,
            f"{number(figure.value)} {figure.unit}",
            f"{figure.must_be} {figure.target:g}" if figure.must_be else "",
            _VERDICTS[figure.met],
            figure.detail,
        )
        for figure in figures
    ]
    table(title, ("", "measured", "target", "", ""), rows)


def save(name: str, figures: Sequence[Figure], **more: Any) -> None:
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
    }
    judged = [asdict(figure) | {"met": figure.met} for figure in figures]
    whole = {"version": 1, "at": datetime.now(UTC), "machine": machine, "figures": judged, **more}
    (OUT / f"{name}.json").write_bytes(orjson.dumps(whole, option=orjson.OPT_INDENT_2))
