"""An executor's connection to one upstream server, kept by a task of its own."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mcp import Client, ClientSession
from mcp.shared.exceptions import SessionNotFoundError
from mcp.types import CallToolResult, ToolListChangedNotification

from .pins import Pin
from .server import Server, cause_of, definitions

log = logging.getLogger("toolbus")

CHECK_SECONDS = 10.0
CONNECT_SECONDS = 60.0  # npx and uvx may download the server first
_LIST_SECONDS = 10
_PAUSE_SECONDS = 0.5  # between attempts, so that calls cannot make a broken server start in a tight loop


class Connection:
    """`seen` gets the server's definitions: on connecting, every few seconds, and for each `checked`."""

    def __init__(self, name: str, server: Server, seen: Callable[[dict[str, Pin]], None]) -> None:
        self._name, self._server, self._seen = name, server, seen
        self.client: Client | None = None  # while its latest check was answered
        self._calls: Counter[ClientSession] = Counter()
        self._down = self._closed = False
        self._proven = False  # the current connection has answered once, so losing it is no reason to pause
        self._wake = asyncio.Event()
        self._waiting: list[asyncio.Future[Client | None]] = []
        # The SDK's client has to be opened and closed by one task. The last keeps the current one.
        self._tasks = [asyncio.create_task(self._keep())]

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._answer(len(self._waiting), None)

    async def checked(self) -> Client | None:
        """The client, once the server has listed its tools anew. None if it cannot be reached."""
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(answer)
        self._wake.set()
        client: Client | None = await answer
        return client

    async def call(self, client: Client, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        session = client.session
        self._calls[session] += 1
        try:
            # The session's own method sends once. The client's may send again.
            return await session.call_tool(tool, arguments)
        except Exception:
            self.client = None
            self._wake.set()
            raise
        finally:
            self._calls -= Counter([session])

    async def _keep(self) -> None:
        while self._in_charge():
            self._proven = False
            try:
                await self._connect_and_watch()
            except Exception as error:
                if self._in_charge():
                    self._lost(error)
            if not self._proven and self._in_charge():
                self._answer(len(self._waiting), None)
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._rest()
                self._wake.clear()

    def _in_charge(self) -> bool:
        return not self._closed and asyncio.current_task() is self._tasks[-1]

    async def _hand_over(self, client: Client) -> None:
        """Open a new session at once, and keep the forgotten one for the answers that are on their way."""
        self._tasks = [task for task in self._tasks if not task.done()] + [asyncio.create_task(self._keep())]
        while client.session in self._calls:
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _connect_and_watch(self) -> None:
        async with (
            asyncio.timeout(CONNECT_SECONDS) as limit,
            self._server.connect(message_handler=self._notified) as client,
        ):
            limit.reschedule(None)
            await self._check(client)
            while self._in_charge():
                await self._rest()
                await self._check(client)

    async def _check(self, client: Client) -> None:
        self._wake.clear()
        asking = len(self._waiting)  # who asks from now on needs a later listing
        try:
            async with asyncio.timeout(_LIST_SECONDS):
                found = await definitions(client)
        except Exception as error:
            self.client = None
            if client.session not in self._calls:
                raise
            if isinstance(error, SessionNotFoundError):
                await self._hand_over(client)
                return
            # The server may only be busy, and to reconnect would kill it in the middle of a write.
            self._lost(error)
            self._answer(asking, None)
            return
        self._seen(found)
        if self._down:
            log.info("The MCP server %s answers again.", self._name)
        self.client, self._proven, self._down = client, True, False
        self._answer(asking, client)

    async def _rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CHECK_SECONDS):
                await self._wake.wait()

    async def _notified(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._wake.set()

    def _lost(self, error: Exception) -> None:
        if not self._down:
            log.warning("The MCP server %s does not answer: %s", self._name, cause_of(error))
        self.client, self._down = None, True

    def _answer(self, count: int, client: Client | None) -> None:
        answered, self._waiting = self._waiting[:count], self._waiting[count:]
        for answer in answered:
            if not answer.done():
                answer.set_result(client)
