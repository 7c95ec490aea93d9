"""An audit topic on real Kafka, and forwarders of it."""

import asyncio
import os
from contextlib import asynccontextmanager

from tests.audit.logs import Log, toolbus
from tests.audit.sending import sink_of
from tests.bus.helpers import PATIENCE, Fleet, deliver
from tests.fleet import until
from toolbus_consumers.forwarder import Forwarder
from toolbus_consumers.parked import Parked
from toolbus_schemas import topics
from toolbus_schemas.bus.admin import describe_group
from toolbus_schemas.settings import AuditSettings


class Topic(Fleet):
    def __init__(self, bootstrap, fleet, folder):
        super().__init__(fleet, kafka=bootstrap)
        self.name, self.log, self.folder = topics.audit(fleet), Log(fleet), folder
        self.keys = self.log.save_keys(folder / "auditor.json")
        self.auditor = AuditSettings(fleet=fleet, kafka=bootstrap, auditor_keys=self.keys)
        self.env = os.environ | {
            "TOOLBUS_FLEET": fleet,
            "TOOLBUS_KAFKA": bootstrap,
            "TOOLBUS_AUDITOR_KEYS": str(self.keys),
        }

    async def __aenter__(self):
        await self.apply()
        self._publisher = await self.publisher()
        return self

    async def write(self, values, partition=0, topic=None):
        await deliver(self._publisher, topic or self.name, partition, values)

    def group_of(self, sink):
        return topics.audit_group(self.settings.fleet, sink)

    async def lag(self, sink):
        return (await describe_group(self.settings, self.name, self.group_of(sink))).lag

    async def caught_up(self, sink):
        async def done():
            return await self.lag(sink) == 0

        await until(done)

    def forwarder(self, sink, **settings):
        parked = Parked(self.folder / "parked", self.group_of(sink))
        return Forwarder(self.auditor, self.group_of(sink), sink_of(sink, **settings), parked)

    @asynccontextmanager
    async def forwarding(self, sink, **settings):
        stop, forwarder = asyncio.Event(), self.forwarder(sink, **settings)
        async with asyncio.timeout(2 * PATIENCE), asyncio.TaskGroup() as tasks:
            tasks.create_task(forwarder.run(stop))
            yield forwarder
            stop.set()

    async def forward(self, sink, **settings):
        async with self.forwarding(sink, **settings):
            await self.caught_up(sink)

    async def command(self, *arguments, **env):
        return await asyncio.to_thread(toolbus, *arguments, env=self.env | env, cwd=self.folder)
