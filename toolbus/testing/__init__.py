"""For tool authors' tests: the real pipeline and ledger, with no Kafka and no Redis server."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from fakeredis import FakeAsyncRedis, FakeServer

from toolbus.client import Client
from toolbus.client.run import Run
from toolbus.sessions import Issuer, Session
from toolbus_executor.ledger import begin_epoch
from toolbus_executor.secrets import Secrets
from toolbus_executor.toolbox import Toolbox
from toolbus_executor.worker import Worker, declared_secrets
from toolbus_schemas import keygen, topics
from toolbus_schemas.audit import AuditEvent, unverified_events
from toolbus_schemas.catalog import Builtin
from toolbus_schemas.keys import Keys
from toolbus_schemas.settings import ExecutorSettings

from .bus import MemoryBus
from .clock import Clock, ClockedStore

__all__ = ["Harness"]

_SERVICE = "harness"


class Harness:
    """`async with Harness(tools) as h`. `secrets` gives the tools' secrets; other keywords are settings."""

    def __init__(
        self, toolbox: Toolbox, *, secrets: Mapping[str, str] | None = None, **settings: Any
    ) -> None:
        self.clock = Clock()
        self.bus = MemoryBus()
        self._toolbox, self._secrets = toolbox, secrets
        # Not read from the environment: a test must behave the same on every machine.
        given: dict[str, Any] = {"fleet": "harness", "executor_keys": Path(), "drain_seconds": 0.5} | settings
        if unknown := given.keys() - ExecutorSettings.model_fields.keys():
            raise TypeError(f"{min(unknown)} is not an executor setting.")
        self._settings = ExecutorSettings.model_construct(**given)
        self._keys = keygen.generate("harness")
        self.issuer = Issuer(
            keys=Keys(self._keys["issuer"], "issuer"), fleet=self._settings.fleet, clock=self.clock
        )

    async def __aenter__(self) -> Self:
        settings = self._settings
        if self._secrets is None:
            secrets = declared_secrets(self._toolbox, settings)
        else:
            secrets = Secrets(self._secrets, None, self._secrets)
        async with AsyncExitStack() as stack:
            store = ClockedStore(self._redis(), self.clock)
            stack.push_async_callback(store.close)
            await begin_epoch(store, settings.fleet, settings.lease_seconds, self.clock)
            keys = Keys(self._keys["executor"], "executor")
            worker = Worker(self._toolbox, settings, keys, self.bus, store, secrets, clock=self.clock)
            await stack.enter_async_context(worker)
            stack.callback(asyncio.create_task(worker.serve()).cancel)
            self.client = await stack.enter_async_context(
                Client(_SERVICE, bus=self.bus, clock=self.clock, fleet=settings.fleet, kafka="memory")
            )
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def session(
        self, *, tenant: str = "acme", user: str = "u1", roles: Iterable[str] = (), **more: Any
    ) -> Session:
        """Takes the keywords of `Issuer.issue`."""
        return self.issuer.issue(tenant=tenant, user=user, roles=roles, service=_SERVICE, **more)

    def run(self, **session: Any) -> Run:
        """A run in a new session. Takes the keywords of `session`."""
        return self.client.run(self.session(**session))

    @property
    def audit(self) -> list[AuditEvent]:
        """The audit events so far, without the client's own requests for the list of tools."""
        records = self.bus.records[topics.audit(self._settings.fleet)]
        events = (event for record in records for event in unverified_events(record.value))
        return [event for event in events if event["tool"] != Builtin.TOOLS]

    def _redis(self) -> Any:
        return FakeAsyncRedis(server=FakeServer())
