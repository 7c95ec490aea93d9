"""Comparing mounted servers with their lock files, and accepting what changed."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import unified_diff

from toolbus_executor.mounts import Mount
from toolbus_executor.mounts.pins import Pin, write_pins
from toolbus_executor.toolbox import Toolbox
from toolbus_schemas.settings import SettingsError


@dataclass(frozen=True)
class Change:
    mount: Mount
    tool: str
    offered: Pin | None
    problem: str  # why it cannot be accepted

    @property
    def diff(self) -> str:
        old, new = (
            pin.text.splitlines() if pin else [] for pin in (self.mount.pins.get(self.tool), self.offered)
        )
        name = f"{self.mount.name}/{self.tool}"
        return "\n".join(unified_diff(old, new, f"{name} (accepted)", f"{name} (offered)", lineterm=""))


async def changes_of(toolbox: Toolbox, only: Collection[str] | None = None) -> list[Change]:
    """Raises `UpstreamError` if a server does not answer."""
    mounted = {tool for mount in toolbox.mounts.values() for tool in mount.options}
    if not mounted:
        raise SettingsError("That toolbox mounts no MCP server.")
    if unknown := set(only or ()) - mounted:
        raise SettingsError(f"{min(unknown)} is not mounted. There are: {', '.join(sorted(mounted))}.")
    changes = []
    for mount in toolbox.mounts.values():
        wanted = [tool for tool in mount.options if not only or tool in only]
        offered = await mount.offered() if wanted else {}
        changes += [
            Change(mount, tool, offered.get(tool), _problem(mount, tool, offered))
            for tool in wanted
            if tool not in offered or offered[tool] != mount.pins.get(tool)
        ]
    return changes


def pin(changes: list[Change]) -> None:
    """What is pinned is what was shown, whatever the server offers by now."""
    for mount in {change.mount: None for change in changes}:
        accepted = {c.tool: c.offered for c in changes if c.mount is mount and c.offered}
        write_pins(mount.lock, mount.name, mount.pins | accepted)


def _problem(mount: Mount, tool: str, offered: dict[str, Pin]) -> str:
    if tool not in offered:
        return f"{mount.name} has no such tool. It has: {', '.join(offered) or 'none'}."
    try:
        mount.register(Toolbox(), tool, offered[tool])
    except ValueError as error:
        return str(error)
    return ""
