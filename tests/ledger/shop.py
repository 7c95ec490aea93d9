"""A fleet with one counted write, on any Redis."""

import asyncio
import os
from contextlib import asynccontextmanager

from pydantic import BaseModel

from tests.fleet import Fleet
from toolbus import Approval, Toolbox
from toolbus_executor.calls import spread_of
from toolbus_executor.ledger import key_prefix
from toolbus_executor.ledger.store import ClusterStore
from toolbus_schemas import topics
from toolbus_schemas.events import decode_call


class Order(BaseModel):
    name: str


class Shop:
    def __init__(self):
        self.shipped = []
        self.open = asyncio.Event()
        self.open.set()
        self.tools = Toolbox()

        @self.tools.tool(effect="write", roles=[], resource=lambda ctx, args: args.name, timeout=60)
        async def ship(ctx, args: Order):
            """Ship an order."""
            self.shipped.append(args.name)
            await self.open.wait()
            return args.name

        held = self.tools.tool(name="ship_held", effect="write", roles=[], approval=Approval(roles=[]))
        held(ship)
        counting = Approval(roles=[], summary=lambda ctx, args: f"{len(self.shipped)} are shipped.")
        self.tools.tool(name="ship_counted", effect="write", roles=[], approval=counting)(ship)

    async def start(self, fleet):
        self.fleet = fleet
        self.worker = await fleet.worker(self.tools, lease_seconds=3)
        self.client = await fleet.client()
        self.key = key_prefix(fleet.name, spread_of("acme") % ClusterStore.shards)

    async def ship(self, name, tenant="acme", **options):
        return await self.client.run(self.fleet.session(tenant)).call("ship", {"name": name}, **options)

    async def deliver_again(self, result):
        topic = topics.calls(self.fleet.name)
        records = await self.fleet.records(topic)
        record = next(r for r in records if decode_call(r.value)["call_id"] == result.call_id)
        publisher = await self.fleet.bus.publisher()
        assert await publisher.send(topic, record.partition, record.key, record.value)
        await publisher.close()

    async def effects_told(self, result):
        return [event["effect"] for event in await self.fleet.audit(call_id=result.call_id)]


@asynccontextmanager
async def open_shop(kafka, url, folder, **env):
    fleet = Fleet(f"shop-{os.urandom(6).hex()}", kafka.bootstrap, url, folder)
    fleet.env |= env
    async with fleet:
        shop = Shop()
        await shop.start(fleet)
        yield shop
