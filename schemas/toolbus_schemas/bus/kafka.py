"""The bus on Kafka.

It stands on aiokafka's connections, protocol and record codec. It does without aiokafka's producer
and consumer, which cost too much for each record, can hang in an outage, and can lose a position.
"""

import random
import sys
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from toolbus_schemas import topics
from toolbus_schemas.bus import BusError
from toolbus_schemas.bus.admin import create_topics
from toolbus_schemas.bus.cluster import (
    EARLIEST,
    LATEST,
    Cluster,
    Health,
    Unavailable,
    closed_on_error,
    patiently,
)
from toolbus_schemas.bus.group import KafkaGroup
from toolbus_schemas.bus.publisher import KafkaPublisher
from toolbus_schemas.bus.reader import Cursor, Reader, check_readable
from toolbus_schemas.bus.records import KafkaRecord
from toolbus_schemas.bus.security import Connector
from toolbus_schemas.settings import KafkaSettings

# Long enough for an election, once a broker has answered.
_OPEN_SECONDS = 6
_SCAN_RECORDS = 512
_SCAN_SILENCE_SECONDS = 30
_GROWTH_SECONDS = 5


class KafkaTail:
    def __init__(self, cluster: Cluster, topic: str, partition: int, position: int) -> None:
        self.partition = partition
        self._cluster = cluster
        self._reader = Reader(cluster, topic)
        self._reader.follow([Cursor(partition, position)])

    async def fetch(self, limit: int) -> Sequence[KafkaRecord]:
        return await self._reader.fetch(limit)

    async def close(self) -> None:
        await self._reader.close()
        await self._cluster.aclose()


class KafkaBus:
    """Holds no connection itself: close each publisher, group and tail that it opens."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._health = Health()
        self._connector = Connector(settings)

    async def publisher(self) -> KafkaPublisher:
        return KafkaPublisher(await self._connect())

    async def group(self, topic: str, name: str, holes: bool = False) -> KafkaGroup:
        """With `holes`, what retention took unread comes as a `Hole`, to be finished like a record."""
        cluster = await self._connect()
        group = KafkaGroup(cluster, topic, name, self._settings.kafka_session_seconds, holes)
        async with closed_on_error(group.close):
            await patiently(lambda: check_readable(cluster, topic), _OPEN_SECONDS)
            await group.start()
        return group

    async def tail(self, topic: str) -> KafkaTail:
        cluster = await self._connect()

        async def position() -> tuple[int, int]:
            leaders = await check_readable(cluster, topic)
            number = random.choice([number for number, leader in leaders.items() if leader])
            return number, (await cluster.offsets(topic, {number: leaders[number]}, LATEST))[number]

        async with closed_on_error(cluster.aclose):
            if self._settings.create_topics and topic.startswith(topics.results(self._settings.fleet, "")):
                await create_topics(cluster, [topics.results_topic(topic)])
            return KafkaTail(cluster, topic, *await patiently(position, _OPEN_SECONDS))

    async def scan(
        self, topic: str, since: float | None = None, follow: bool = False
    ) -> AsyncGenerator[list[KafkaRecord]]:
        """All partitions, each in order, from their start or from a Unix time, with no consumer group.

        It stops where the partitions ended when it began, and raises `BusError` if Kafka stays away.
        With `follow` it goes on for ever. To leave early, wrap it in `contextlib.aclosing`.
        """
        cluster = await self._connect()
        reader = Reader(cluster, topic)
        try:
            reader.follow(await patiently(lambda: _span(cluster, topic, since, follow), _OPEN_SECONDS))
            checked_at = time.monotonic()
            while unread := [c for c in reader.cursors.values() if c.unread or c.position < c.stop]:
                if records := await reader.fetch(_SCAN_RECORDS):
                    yield records
                now = time.monotonic()
                if follow and now - checked_at > _GROWTH_SECONDS:
                    checked_at = now
                    await _follow_new_partitions(cluster, topic, reader)
                elif not follow and records:
                    checked_at = now
                elif not follow and now - checked_at > _SCAN_SILENCE_SECONDS:
                    raise Unavailable(f"Kafka stopped serving partition {unread[0].partition} of {topic}.")
        finally:
            await reader.close()
            await cluster.aclose()

    async def _connect(self) -> Cluster:
        cluster = Cluster(self._settings, self._health, self._connector)
        async with closed_on_error(cluster.aclose):
            await cluster.metadata([])
        return cluster


async def _span(cluster: Cluster, topic: str, since: float | None, follow: bool) -> list[Cursor]:
    leaders = await check_readable(cluster, topic)
    ends = await cluster.offsets(topic, leaders, LATEST)
    starts = await cluster.offsets(topic, leaders, EARLIEST if since is None else max(0, int(since * 1000)))
    return [
        Cursor(number, start if start >= 0 else ends[number], sys.maxsize if follow else ends[number])
        for number, start in starts.items()
    ]


async def _follow_new_partitions(cluster: Cluster, topic: str, reader: Reader) -> None:
    with suppress(BusError):
        if new := (await cluster.leaders(topic)).keys() - reader.cursors.keys():
            reader.follow([*reader.cursors.values(), *(Cursor(number, 0) for number in new)])
