"""An event-driven tool executor for LLM agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolbus.client import Client as Client
    from toolbus.client.blocking import BlockingClient as BlockingClient
    from toolbus.client.run import Run as Run
    from toolbus.results import Refused as Refused
    from toolbus.results import Result as Result
    from toolbus.results import Round as Round
    from toolbus.sessions import Issuer as Issuer
    from toolbus.sessions import Session as Session
    from toolbus_executor.context import Context as Context
    from toolbus_executor.hosts import HostNotAllowed as HostNotAllowed
    from toolbus_executor.options import Approval as Approval
    from toolbus_executor.options import Rate as Rate
    from toolbus_executor.options import ToolError as ToolError
    from toolbus_executor.toolbox import Toolbox as Toolbox
    from toolbus_schemas.approvals import ApprovalRequest as ApprovalRequest
    from toolbus_schemas.bus import BusError as BusError
    from toolbus_schemas.codes import Code as Code
    from toolbus_schemas.settings import SettingsError as SettingsError

# Loaded on first use, so that an agent service imports neither Redis nor the executor.
_HOMES = {
    "Approval": "toolbus_executor.options",
    "ApprovalRequest": "toolbus_schemas.approvals",
    "BlockingClient": "toolbus.client.blocking",
    "BusError": "toolbus_schemas.bus",
    "Client": "toolbus.client",
    "Code": "toolbus_schemas.codes",
    "Context": "toolbus_executor.context",
    "HostNotAllowed": "toolbus_executor.hosts",
    "Issuer": "toolbus.sessions",
    "Rate": "toolbus_executor.options",
    "Refused": "toolbus.results",
    "Result": "toolbus.results",
    "Round": "toolbus.results",
    "Run": "toolbus.client.run",
    "Session": "toolbus.sessions",
    "SettingsError": "toolbus_schemas.settings",
    "ToolError": "toolbus_executor.options",
    "Toolbox": "toolbus_executor.toolbox",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'toolbus' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
