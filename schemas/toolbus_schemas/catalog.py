"""What the fleet tells a client about its tools, and the names of the built-in calls."""

import re
from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256
from typing import Any

from .codes import ToolEffect

TOOL_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")
_PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
BUILTIN_PREFIX = "toolbus."


class Builtin(StrEnum):
    TOOLS = "toolbus.tools"
    RESULT = "toolbus.result"
    CANCEL = "toolbus.cancel"
    RESUME = "toolbus.resume"
    APPROVALS = "toolbus.approvals.list"
    APPROVAL = "toolbus.approvals.show"
    DECIDE = "toolbus.approvals.decide"
    UNKNOWNS = "toolbus.unknown.list"
    SETTLE = "toolbus.unknown.settle"
    SWITCHES = "toolbus.switches.list"
    SWITCH = "toolbus.switches.set"


@dataclass(frozen=True)
class ToolInfo:
    name: str
    description: str
    schema: dict[str, Any]
    effect: ToolEffect = "read"
    timeout: float = 30
    version: str = ""
    idempotent: bool = False
    untrusted: bool = False


def portable_name(name: str) -> str:
    """The name itself if every provider takes it; else a readable form, with a digest that keeps it apart."""
    if _PORTABLE.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    return f"{readable[:53]}_{sha256(name.encode()).hexdigest()[:10]}"
