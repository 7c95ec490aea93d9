"""Built-in calls. They are tools, so they pass the same gate, dedupe and audit as any other."""

from functools import partial
from typing import TYPE_CHECKING

from ..tools import Tool
from . import agents, approvers, operators
from .registry import DECLARED

if TYPE_CHECKING:
    from ..pipeline import Pipeline

__all__ = ["agents", "approvers", "builtin_tools", "operators"]


def builtin_tools(pipeline: Pipeline) -> dict[str, Tool]:
    return {name: make(partial(handler, pipeline)) for name, (handler, make) in DECLARED.items()}
