import asyncio
from contextlib import asynccontextmanager

from aiokafka.admin import AIOKafkaAdminClient

from toolbus_schemas import topics
from toolbus_schemas.bus.admin import apply_topics, describe_group
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.settings import KafkaSettings

PATIENCE = 60


class Fleet:
    """A fleet's topics on one cluster. Closes whatever was opened through it."""

    def __init__(self, name, **settings):
        self.settings = KafkaSettings(fleet=name, **settings)
        self.bus = KafkaBus(self.settings)
        self.calls = topics.calls(name)
        self.results = topics.results(name, "research")
        self.group_name = topics.executor_group(name)
        self._opened = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(opened.close() for opened in self._opened))

    async def apply(self, partitions=2, services=()):
        return await apply_topics(self.settings, services, partitions)

    async def publisher(self):
        return self._keep(await self.bus.publisher())

    async def group(self, **options):
        return self._keep(await self.bus.group(self.calls, self.group_name, **options))

    async def tail(self, topic):
        return self._keep(await self.bus.tail(topic))

    async def state(self):
        return await describe_group(self.settings, self.calls, self.group_name)

    async def scan(self, topic, **options):
        return [record async for records in self.bus.scan(topic, **options) for record in records]

    @asynccontextmanager
    async def admin(self):
        admin = AIOKafkaAdminClient(bootstrap_servers=self.settings.kafka)
        await admin.start()
        try:
            yield admin
        finally:
            await admin.close()

    def _keep(self, opened):
        self._opened.append(opened)
        return opened


def numbered(numbers):
    return [b"%d" % number for number in numbers]


def values(records):
    return [record.value for record in records]


async def deliver(publisher, topic, partition, payloads):
    async with asyncio.timeout(PATIENCE):
        batches = {publisher.send(topic, partition, None, payload) for payload in payloads}
        assert all([await batch for batch in batches])


async def read(source, count):
    records = []
    async with asyncio.timeout(PATIENCE):
        while len(records) < count:
            records += await source.fetch(min(64, count - len(records)))
    return records


async def read_until(source, last):
    """The values up to `last`, without the duplicates that a retry may leave."""
    seen = []
    async with asyncio.timeout(PATIENCE):
        while last not in seen:
            seen += values(await source.fetch(64))
    return list(dict.fromkeys(seen))
