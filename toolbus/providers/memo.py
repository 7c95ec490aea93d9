"""Forms of a tool, built once for all sessions and kept while a client knows the tool."""

import weakref
from collections.abc import Callable

from toolbus_schemas.catalog import ToolInfo


def per_tool[T](build: Callable[[ToolInfo], T]) -> Callable[[ToolInfo], T]:
    built: dict[int, T] = {}

    def form_of(tool: ToolInfo) -> T:
        if id(tool) not in built:
            built[id(tool)] = build(tool)
            weakref.finalize(tool, built.pop, id(tool), None)
        return built[id(tool)]

    return form_of
