"""What the client knows of the fleet's tools."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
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
    asked_at: float = -1e9
    asker: Session | None = None
    loading: asyncio.Task[Catalog] | None = None


class Catalogs:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._views: dict[Hashable, _View] = {}
        # By digest. Sessions with different roles often see the same tools, which are then kept once.
        self._shared: WeakValueDictionary[str, Catalog] = WeakValueDictionary()
        self._newest: Catalog | None = None
        # Every tool seen so far, by its name and by its name for providers.
        self.known: dict[str, ToolInfo] = {}
        self.stale_at: dict[str, float] = {}  # for each tool, since no one session need see them all
        transport.on_tool_changed = self._take_for_write

    async def of(self, session: Session) -> Catalog:
        """Raises `Refused`."""
        view = self._view(session)
        loading = self._load(view, session, _FRESH_SECONDS)
        asker = view.asker
        try:
            return await asyncio.shield(loading)
        except Refused:
            # Another session's trouble, such as having expired, says nothing about this one.
            return await (loading if asker is session else self._fetch(view, session))

    async def learn(self, session: Session, seconds: float) -> None:
        """Wait up to `seconds` for the session's tools. A call can be sent without knowing its tool."""
        view = self._view(session)
        loading = self._load(view, session, _RELEARN_SECONDS / 6)
        asker = view.asker
        await self._wait(loading, view.asked_at + seconds)
        if asker is not session and loading.done() and not loading.cancelled() and loading.exception():
            await self._wait(self._start(view, session), view.asked_at + seconds)

    def refresh(self, session: Session, tool: str) -> None:
        """In the background. If this session is not shown the tool, another soon has the chance."""
        self.stale_at[tool] = self._transport.clock() + _FRESH_SECONDS
        self._load(self._view(session), session, _RELEARN_SECONDS)

    def _take_for_write(self, name: str) -> None:
        self.known |= {
            n: replace(tool, effect="write") for n, tool in self.known.items() if tool.name == name
        }

    async def _wait(self, loading: asyncio.Task[Catalog], until: float) -> None:
        patience = until - self._transport.clock()
        if patience > 0 and not loading.done():
            await asyncio.wait([loading], timeout=patience)

    def _view(self, session: Session) -> _View:
        key = (frozenset(session.roles), session._claims.tools, session.kind)
        view = self._views[key] = self._views.pop(key, _View())
        if len(self._views) > _MOST_VIEWS:
            del self._views[next(iter(self._views))]
        return view

    def _load(self, view: _View, session: Session, max_age: float) -> asyncio.Task[Catalog]:
        loading, age = view.loading, self._transport.clock() - view.asked_at
        if loading is None or age > max_age or (loading.done() and view.catalog is None):
            return self._start(view, session)
        return loading

    def _start(self, view: _View, session: Session) -> asyncio.Task[Catalog]:
        view.asked_at, view.asker = self._transport.clock(), session
        loading = view.loading = asyncio.create_task(self._fetch(view, session))
        loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # seen, if nobody waits
        return loading

    async def _fetch(self, view: _View, session: Session) -> Catalog:
        view.catalog = self._newest = catalog = await self._download(session, view.catalog or self._newest)
        self.known |= catalog.by_name
        self.stale_at |= dict.fromkeys(catalog.by_name, self._transport.clock() + _RELEARN_SECONDS)
        return catalog

    async def _download(self, session: Session, likely: Catalog | None) -> Catalog:
        catalog = Catalog("", [])
        while True:
            arguments = {"known": likely.digest if likely else "", "start": len(catalog.tools)}
            page = value_of(await ask(self._transport, session, Builtin.TOOLS, arguments))
            if held := self._shared.get(page["digest"]):
                return held
            if catalog.tools and page["digest"] != catalog.digest:
                catalog = Catalog("", [])  # it changed between pages
                continue
            catalog.digest = page["digest"]
            catalog.tools += [ToolInfo(**tool) for tool in page["tools"]]
            if len(catalog.tools) >= page["count"]:
                return self._shared.setdefault(catalog.digest, catalog)
