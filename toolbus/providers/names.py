"""Tool names that every provider takes."""

import hashlib
import re
from collections.abc import Iterable

_PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def portable_name(name: str) -> str:
    """The name itself if it works everywhere; else a readable form, with a digest that keeps it apart."""
    if _PORTABLE.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    return f"{readable[:53]}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"


def check_distinct(names: Iterable[str]) -> None:
    owners: dict[str, str] = {}
    for name in names:
        if (owner := owners.setdefault(portable_name(name), name)) != name:
            raise ValueError(f"The tools {owner!r} and {name!r} would share a name: rename one.")
