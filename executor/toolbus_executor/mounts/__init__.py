"""Another MCP server's tools, behind the fleet."""

from .mount import Mount, MountedOptions
from .pins import UpstreamError
from .server import Server, require_sdk

__all__ = ["Mount", "MountedOptions", "Server", "UpstreamError", "require_sdk"]
