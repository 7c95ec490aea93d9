"""What the client knows of the fleet's tools."""

import asyncio
import json
import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

import orjson

from toolbus import providers
from toolbus.providers.formats import definitions_json
from toolbus.results import Refused
from toolbus.sessions import Session
from toolbus_schemas.catalog import Builtin, ToolInfo

from .requests import ask, value_of
from .transport import Transport

_FRESH_SECONDS = 1  # for a listing, so that a switch shows within two
_RELEARN_SECONDS = 30  # for a call, which needs only a tool's effect and timeout
_UNKNOWN_SECONDS = 5  # for a call to a tool that is not listed
_BORROWED_SECONDS = 0.2  # of waiting for another session's request
_DOWNLOAD_SECONDS = 2  # and for its download
_MOST_VIEWS = 256


@dataclass
class Catalog:
    digest: str
    tools: list[ToolInfo]
    _exported: dict[str, bytes] = field(default_factory=dict)

    @cached_property
    def by_name(self) -> dict[str, ToolInfo]:
        """Also by their names for providers."""
        own = {tool.name: tool for tool in self.tools}
        return {providers.portable_name(name): tool for name, tool in own.items()} | own

    def definitions(self, format: str) -> list[dict[str, Any]]:
        if format not in self._exported:
            self._exported[format] = definitions_json(format, self.tools)
        # A copy each time, since callers add to it, say a cache marker.
        copy: list[dict[str, Any]] = orjson.loads(self._exported[format])
        return copy


@dataclass
class _View:
    """The catalog as sessions with the same roles and tool list see it."""

    catalog: Catalog | None = None
    listed_at: float = -math.inf  # when that was asked for
    # The latest request for it
    loading: asyncio.Task[Catalog] | None = None
    asker: Session | None = None
    asked_at: float = -math.inf
    download: asyncio.Task[Catalog] | None = None

    def under_way(self) -> asyncio.Task[Catalog] | None:
        return self.loading if self.loading and not self.loading.done() else None


class Catalogs:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._views: dict[Hashable, _View] = {}
        # By digest. Sessions with different roles often see the same tools, which are then kept once.
        self._shared: WeakValueDictionary[str, Catalog] = WeakValueDictionary()
        self._tools: WeakValueDictionary[bytes, ToolInfo] = WeakValueDictionary()  # likewise, across catalogs
        # Every tool seen so far, by its name and by its name for providers.
        self.known: dict[str, ToolInfo] = {}
        self.stale_at: dict[str, float] = {}  # for each tool, since no one session need see them all
        transport.on_tool_changed = self._take_for_write

    async def of(self, session: Session, max_age: float = _FRESH_SECONDS) -> Catalog:
        """Raises `Refused`."""
        view, oldest = self._view(session), self._transport.clock() - max_age
        if view.listed_at < oldest and view.asker is not session and (borrowed := view.under_way()):
            # That session may be refused, or never answered, which says nothing about this one.
            await asyncio.wait([borrowed], timeout=_BORROWED_SECONDS)
        if view.catalog and view.listed_at >= oldest:
            return view.catalog
        own = view.under_way() if view.asker is session else None
        return await asyncio.shield(own or self._start(view, session))

    async def learn(self, session: Session, seconds: float) -> None:
        """Wait up to `seconds` for the session's tools. A call can be sent without knowing its tool."""
        with suppress(Refused, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.of(session, _UNKNOWN_SECONDS)

    def refresh(self, session: Session, tool: str) -> None:
        """In the background. If this session is not shown the tool, another soon has the chance."""
        view, now = self._view(session), self._transport.clock()
        self.stale_at[tool] = now + _FRESH_SECONDS
        if now - view.listed_at > _RELEARN_SECONDS and now - view.asked_at > _FRESH_SECONDS:
            self._start(view, session)

    def _take_for_write(self, name: str) -> None:
        changed = {alias: tool for alias, tool in self.known.items() if tool.name == name}
        self.known |= {alias: replace(tool, effect="write") for alias, tool in changed.items()}

    def _view(self, session: Session) -> _View:
        key = (frozenset(session.roles), session._claims.tools, session.kind)
        view = self._views[key] = self._views.pop(key) if key in self._views else _View()
        if len(self._views) > _MOST_VIEWS:
            del self._views[next(iter(self._views))]
        return view

    def _start(self, view: _View, session: Session) -> asyncio.Task[Catalog]:
        view.asked_at, view.asker = self._transport.clock(), session
        loading = view.loading = asyncio.create_task(self._fetch(view, session, view.asked_at))
        loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # seen, if nobody waits
        return loading

    async def _fetch(self, view: _View, session: Session, asked_at: float) -> Catalog:
        """The digest comes first, so that however many sessions ask at once, one downloads the tools."""
        digest = value_of(await ask(self._transport, session, Builtin.TOOLS, {}))["digest"]
        if digest not in self._shared and view.download and not view.download.done():
            await asyncio.wait([view.download], timeout=_DOWNLOAD_SECONDS)
        if not (catalog := self._shared.get(digest)):
            view.download = asyncio.create_task(self._download(session))
            catalog = await view.download
        if asked_at >= view.listed_at:
            view.catalog, view.listed_at = catalog, asked_at
            self.known |= catalog.by_name
            self.stale_at |= dict.fromkeys(catalog.by_name, self._transport.clock() + _RELEARN_SECONDS)
        return catalog

    async def _download(self, session: Session) -> Catalog:
        catalog = Catalog("", [])
        while True:
            page = value_of(await ask(self._transport, session, Builtin.TOOLS, {"start": len(catalog.tools)}))
            if catalog.tools and page["digest"] != catalog.digest:
                catalog = Catalog("", [])  # it changed between pages
                continue
            catalog.digest = page["digest"]
            catalog.tools += map(self._tool, page["tools"])
            if len(catalog.tools) >= page["count"]:
                return self._shared.setdefault(catalog.digest, catalog)

    def _tool(self, entry: dict[str, Any]) -> ToolInfo:
        return self._tools.setdefault(sha256(json.dumps(entry).encode()).digest(), ToolInfo(**entry))
