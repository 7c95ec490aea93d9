"""A member of a consumer group: it reads its partitions, and commits what is finished."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from toolbus_schemas.bus import BusError, Record
from toolbus_schemas.bus.cluster import (
    RETRY_SECONDS,
    Cluster,
    Unavailable,
    Warnings,
    Worker,
    cancel,
    patiently,
)
from toolbus_schemas.bus.membership import Membership, MetadataTooLarge, Rebalancing
from toolbus_schemas.bus.progress import MAX_METADATA, Checkpoint, Progress
from toolbus_schemas.bus.reader import Cursor, Reader
from toolbus_schemas.bus.records import KafkaRecord

CLOSE_SECONDS = 5.0
STUCK_SECONDS = 60.0
# Between heartbeats, and between commits.
_BEAT_SECONDS = 0.5
_WATCH_SECONDS = 2.0
# Short, because a caller that asks for nothing is waiting for room, and wants records as soon as it has some.
_PAUSE_SECONDS = 0.02


class KafkaGroup:
    def __init__(self, cluster: Cluster, topic: str, name: str, session_seconds: float, holes: bool) -> None:
        self._cluster = cluster
        self._topic = topic
        self._session_seconds = session_seconds
        self._membership = Membership(cluster, topic, name, session_seconds)
        self._reader = Reader(cluster, topic, holes)
        self._committed: dict[int, Checkpoint] = {}
        self._metadata_limit = MAX_METADATA
        self._must_join = True
        # Records are handed out only while no one else can have been given their partitions.
        self._owner_until = 0.0
        self._heard_at = time.monotonic()
        self._keeper = Worker(self._keep_membership)
        self._watcher = Worker(self._watch_topic)
        self._warnings = Warnings()
        self._closed = False

    async def start(self) -> None:
        # The join may have to wait out the session of a member that was killed.
        await patiently(self._join, 2 * self._session_seconds + 15)
        self._keeper.wake()
        self._watcher.wake()

    @property
    def partitions(self) -> list[int]:
        """The partitions assigned to this member."""
        return sorted(self._reader.cursors)

    async def fetch(self, limit: int) -> Sequence[KafkaRecord]:
        if limit <= 0 or time.monotonic() >= self._owner_until:
            await asyncio.sleep(_PAUSE_SECONDS)
            return ()
        if records := self._reader.take(limit):
            return records
        await self._reader.wait()
        return self._reader.take(limit) if time.monotonic() < self._owner_until else ()

    def finish(self, record: Record) -> None:
        # The set of a lost assignment is no longer looked at.
        if (unfinished := cast("KafkaRecord", record).unfinished) is not None:
            unfinished.discard(record.offset)

    def lag(self) -> int:
        return sum(c.progress.lag(c.end) for c in self._reader.cursors.values() if c.progress)

    def stuck(self) -> bool:
        """An outage of Kafka does not count, since restarting this process would not help."""
        health = self._cluster.health
        heard_at = min([self._heard_at, *(cursor.heard_at for cursor in self._reader.cursors.values())])
        silence = time.monotonic() - max(heard_at, health.back_at)
        return not (self._closed or health.lost) and silence > STUCK_SECONDS + self._session_seconds

    def refused(self) -> bool:
        return time.monotonic() < self._cluster.health.refused_until

    async def close(self) -> None:
        if self._closed:
            return
        self._closed, self._owner_until = True, 0.0
        try:
            await cancel(self._keeper.task, self._watcher.task)
            if self._must_join:
                self._membership.hang_up()
            with suppress(BusError):
                await patiently(self._leave, CLOSE_SECONDS)
        finally:
            await self._reader.close()
            await self._cluster.aclose()

    async def _leave(self) -> None:
        with suppress(Rebalancing):
            await self._commit()
        await self._membership.leave()

    async def _keep_membership(self) -> None:
        while True:
            try:
                if self._must_join:
                    await self._join()
                await asyncio.sleep(min(_BEAT_SECONDS, self._session_seconds / 4))
                await self._beat()
                await self._commit()
            except Rebalancing:
                self._must_join = True
            except Unavailable:
                await asyncio.sleep(RETRY_SECONDS)
            except BusError as error:
                self._warnings.say(str(error))
                await asyncio.sleep(_WATCH_SECONDS)

    async def _beat(self) -> None:
        sent_at = time.monotonic()
        await self._membership.heartbeat()
        self._heard_at, self._owner_until = sent_at, sent_at + self._session_seconds

    async def _join(self) -> None:
        """Rebalance, without waiting for unfinished records."""
        self._owner_until = 0.0
        with suppress(Rebalancing):
            await self._commit()
        partitions = await self._membership.join(self._reader.cursors)
        # What moved away is dropped at once, so that no later commit can speak for it.
        self._reader.follow([c for c in self._reader.cursors.values() if c.partition in partitions])
        try:
            committed = await patiently(
                lambda: self._membership.committed(partitions), self._session_seconds / 2
            )
        except BusError:
            self._reader.follow([])
            raise
        self._reader.follow([self._cursor(number, committed[number]) for number in partitions])
        self._committed = committed
        self._must_join = False
        await self._beat()

    def _cursor(self, partition: int, committed: Checkpoint) -> Cursor:
        cursor = self._reader.cursors.get(partition)
        if cursor and committed == self._committed.get(partition):
            # It stayed here and no one else has committed, so running calls need not be delivered again.
            return cursor
        progress = Progress(committed)
        return Cursor(partition, progress.wanted(committed.offset), progress=progress)

    async def _commit(self) -> None:
        changed = {}
        for number, cursor in self._reader.cursors.items():
            assert cursor.progress
            checkpoint = cursor.progress.checkpoint(self._metadata_limit)
            if checkpoint != self._committed.get(number):
                changed[number] = checkpoint
        if changed:
            try:
                await self._membership.commit(changed)
            except MetadataTooLarge as error:
                self._warnings.say(str(error))
                self._metadata_limit //= 2
                raise
            self._committed.update(changed)

    async def _watch_topic(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await self._reader.watch_ends()
            if self._membership.shared_out is not None:
                with suppress(BusError):
                    partitions = len(await self._cluster.leaders(self._topic))
                    if self._membership.shared_out not in (None, partitions):
                        self._must_join = True
