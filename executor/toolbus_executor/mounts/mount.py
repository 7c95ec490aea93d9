"""One mounted server: its tools as they were accepted, and calls to them."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic_core import from_json, to_json

from toolbus_schemas.redaction import Redactor
from toolbus_schemas.settings import SettingsError

from ..context import Context
from ..hosts import Shares
from ..options import ToolError, error_code
from ..tools import Tool, ToolOptions
from .pins import Pin, UpstreamError, read_pins
from .server import Server, cause_of, definitions, never_sent

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import ContentBlock

    from ..toolbox import Toolbox
    from .connection import Connection

log = logging.getLogger("toolbus")

_FIRST_CHECK_SECONDS = 10
_NOT_ACCEPTED = Pin(description="Not accepted yet.", inputSchema={"type": "object"}, outputSchema=None)
_NEED_THE_SCHEMA = ("resource", "audit_args")


class MountedOptions(ToolOptions, total=False):
    name: str
    description: str


class Mount:
    def __init__(
        self,
        toolbox: Toolbox,
        name: str,
        server: Server,
        options: Mapping[str, MountedOptions],
        refusals: Mapping[str, str],
        lock: Path,
    ) -> None:
        if not isinstance(options, Mapping) or not options:
            raise ValueError("tools= names each tool to expose, with its options: {'name': {'effect': ...}}.")
        self.name, self.server, self.options, self.lock = name, server, options, lock
        self.pins = {tool: pin for tool, pin in read_pins(lock, name).items() if tool in options}
        self._refusals = [(re.compile(pattern), error_code(code)) for pattern, code in refusals.items()]
        self._redactor = Redactor(server.credentials)
        self._misfit: ValueError | None = None
        self._tools = {tool: self._register_pinned(toolbox, tool) for tool in options}
        self._connection: Connection | None = None
        self._shares = Shares(asyncio.Semaphore)
        self._users = 0

    def register(self, toolbox: Toolbox, tool: str, pin: Pin) -> Tool:
        """Raises ValueError if the definition and the operator's options do not make a tool."""
        options: dict[str, Any] = {"untrusted": True, "description": pin.description, **self.options[tool]}
        if not options["untrusted"]:
            raise ValueError(
                f"The output of {tool!r} comes from outside, so untrusted= cannot be turned off."
            )
        # What was approved under one definition must not run under the next.
        options["version"] = f"{options.get('version', '')}+{pin.digest[:8]}".lstrip("+")
        for option in _NEED_THE_SCHEMA if pin is _NOT_ACCEPTED else ():
            options.pop(option, None)

        async def handler(ctx: Context, args: dict[str, Any]) -> Any:
            return await self._call(tool, ctx, args)

        name = options.pop("name", tool)
        toolbox.add(name, schema=pin.inputSchema, handler=handler, **options)
        return toolbox.tools[name]

    async def offered(self) -> dict[str, Pin]:
        """Every tool that the server offers now, over a connection of its own."""
        from .connection import CONNECT_SECONDS

        try:
            async with asyncio.timeout(CONNECT_SECONDS), self.server.connect() as client:
                return await definitions(client)
        except Exception as error:
            cause = self._redactor.text(cause_of(error))
            raise UpstreamError(f"The MCP server {self.name} does not answer: {cause}") from None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """A server that is down does not keep the executor from starting."""
        from .connection import Connection

        if self._misfit:
            raise SettingsError(f"{self._misfit} Its definition is from {self.lock}.")
        if waiting := [tool for tool in self.options if tool not in self.pins]:
            log.error(
                "Disabled until `toolbus mcp accept` pins them in %s: %s.", self.lock, ", ".join(waiting)
            )
        connection = self._connection = self._connection or Connection(self.name, self.server, self._compare)
        self._users += 1
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(connection.checked(), _FIRST_CHECK_SECONDS)
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._connection = None
                await connection.close()

    def _register_pinned(self, toolbox: Toolbox, tool: str) -> Tool:
        if tool in self.pins:
            try:
                return self.register(toolbox, tool, self.pins[tool])
            except ValueError as error:
                # The options may be for a newer definition, and accepting that needs the toolbox to load.
                self._misfit = error
        registered = self.register(toolbox, tool, _NOT_ACCEPTED)
        registered.unavailable = True
        return registered

    def _compare(self, offered: dict[str, Pin]) -> None:
        for name, pin in self.pins.items():
            tool, changed = self._tools[name], offered.get(name) != pin
            if changed and not tool.unavailable:
                log.error(
                    "%s is disabled: %s changed or dropped it. See `toolbus mcp accept`.",
                    tool.name,
                    self.name,
                )
            elif tool.unavailable and not changed:
                log.info("%s is enabled: %s offers it as it was accepted.", tool.name, self.name)
            tool.unavailable = changed

    async def _call(self, name: str, ctx: Context, arguments: dict[str, Any]) -> Any:
        from mcp import MCPError

        connection = cast("Connection", self._connection)
        async with AsyncExitStack() as held:
            client = await self._ready(connection, self._tools[name], ctx, held)
            try:
                result = await connection.call(client, name, arguments)
            except MCPError as error:
                failure = _down() if never_sent(error) else self._failure(name, error.message, "RETRYABLE")
                raise failure from None
        text = "\n".join(map(_text_of, result.content))
        data = result.structured_content
        if result.is_error:
            raise self._failure(name, text or (to_json(data).decode() if data else ""), "TOOL_FAILED")
        value = text if data is None or (data == {} and text) else data
        return from_json(self._redactor.json(to_json(value)))

    async def _ready(self, connection: Connection, tool: Tool, ctx: Context, held: AsyncExitStack) -> Client:
        """Nothing is sent yet, so each error from here is sure of its effect.

        A write always checks first. It then never runs under a changed definition, and a server that died
        while idle does not make its outcome unknown.
        """
        try:
            # Over HTTP, each call takes a connection.
            for slots in self._shares.of(self.name, ctx.tenant, tool.name) if self.server.url else ():
                await held.enter_async_context(slots)
            client = connection.client if connection.client and not tool.write else await connection.checked()
        except asyncio.CancelledError:
            if not ctx.cancelled:
                raise
            client = None
        if client is None:
            raise _down()
        if tool.unavailable:
            raise ToolError("TOOL_DISABLED", "This tool is disabled.", effect="none")
        return client

    def _failure(self, name: str, said: str, otherwise: str) -> ToolError:
        """MCP's errors do not say how far a write got. Only the operator can know that of a message."""
        said = self._redactor.text(said[:10_000])
        for pattern, code in self._refusals:
            if pattern.match(said):
                return ToolError(code, said, effect="none")
        if self._tools[name].write:
            log.warning("%s failed upstream, so its outcome is unknown: %s", self._tools[name].name, said)
        return ToolError(otherwise, said)


def _down() -> ToolError:
    return ToolError("RETRYABLE", "The server behind this tool does not answer.", effect="none")


def _text_of(block: ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return block.uri
    text = getattr(block.resource, "text", None) if block.type == "resource" else None
    return f"[{block.type} left out]" if text is None else str(text)
