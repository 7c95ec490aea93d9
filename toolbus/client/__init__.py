"""The client: an agent service's end of the bus."""

import asyncio
import copy
import os
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Self

from opentelemetry import trace

from toolbus.sessions import Session
from toolbus_schemas import topics
from toolbus_schemas.bus import Bus
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.ids import check_id
from toolbus_schemas.settings import ClientSettings, SettingsError
from toolbus_schemas.telemetry import own_tracer_provider

from .catalogs import Catalogs
from .desks import Approvals, Operator
from .renewal import Refresh
from .run import Run
from .threads import in_thread
from .transport import Transport


class Client:
    """One for each process, used with `async with`. Keywords override the TOOLBUS_* settings."""

    def __init__(
        self,
        service: str | None = None,
        *,
        bus: Bus | None = None,
        clock: Callable[[], float] = time.time,
        **settings: Any,
    ) -> None:
        self._settings = ClientSettings.load(service=service, **settings)
        if self._settings.service is None:
            raise SettingsError("Name the agent service: pass service=, or set TOOLBUS_SERVICE.")
        self.service = self._settings.service
        self._bus, self._clock = bus or KafkaBus(self._settings), clock
        self._stack: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        if self._stack:
            raise RuntimeError("This client is open already.")
        fleet = self._settings.fleet
        async with AsyncExitStack() as stack:
            if provider := own_tracer_provider(self.service):
                stack.push_async_callback(in_thread, provider.shutdown)
            tail = await self._bus.tail(topics.results(fleet, self.service))
            stack.push_async_callback(tail.close)
            publisher = await self._bus.publisher()
            stack.push_async_callback(publisher.close)
            partitions = await publisher.partitions(topics.calls(fleet))
            tracer = trace.get_tracer("toolbus", tracer_provider=provider)
            self._transport = Transport(publisher, tail, fleet, partitions, tracer, self._clock)
            stack.push_async_callback(self._transport.close)
            self._catalogs = Catalogs(self._transport)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack:
            async with stack:
                if kind not in (asyncio.CancelledError, KeyboardInterrupt):
                    await self._transport.send_owed()

    def run(self, session: Session, *, id: str | None = None, refresh: Refresh | None = None) -> Run:
        """Start a run, or with the same `id` resume it on any replica.

        `refresh` gives a new envelope for the same session, and is called when this one nears its end.
        """
        run_id = os.urandom(8).hex() if id is None else check_id("A run's id", id)
        return Run(self._open_for(session), self._catalogs, session, run_id, refresh)

    def approvals(self, session: Session) -> Approvals:
        """For a session of kind "approver"."""
        return Approvals(self._open_for(session), session)

    def operator(self, session: Session) -> Operator:
        """For a session of kind "operator"."""
        return Operator(self._open_for(session), session)

    def _anew(self) -> Self:
        """Of one that was never opened: another with its settings, for another event loop."""
        client = copy.copy(self)
        if isinstance(self._bus, KafkaBus):
            client._bus = KafkaBus(self._settings)
        return client

    def _open_for(self, session: Session) -> Transport:
        if self._stack is None:
            raise RuntimeError("The client is not open. Use it in `async with Client(...) as client:`.")
        if not isinstance(session, Session):
            raise TypeError("Give a Session. Session.loads() reads one from its text.")
        if session.service != self.service:
            raise ValueError(f"The session is for the service {session.service!r}, not {self.service!r}.")
        return self._transport
