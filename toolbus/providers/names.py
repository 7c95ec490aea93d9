"""Tool names that every provider takes."""

from collections.abc import Iterable

from toolbus_schemas.catalog import portable_name

__all__ = ["check_distinct", "portable_name"]


def check_distinct(names: Iterable[str]) -> None:
    owners: dict[str, str] = {}
    for name in names:
        if (owner := owners.setdefault(portable_name(name), name)) != name:
            raise ValueError(f"The tools {owner!r} and {name!r} would share a name: rename one.")
