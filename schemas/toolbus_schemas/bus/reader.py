"""Reading partitions of one topic ahead of the caller, within a fixed budget of memory.

Each broker has one long poll that names all its partitions, also those with unread records.
So no partition waits for a poll that left it out, and an idle reader costs next to nothing.
"""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from toolbus_schemas.bus import Undeliverable, codes
from toolbus_schemas.bus.cluster import (
    EARLIEST,
    LATEST,
    RETRY_SECONDS,
    Address,
    Cluster,
    Lane,
    Unavailable,
    Warnings,
    Worker,
    cancel,
    refusal,
)
from toolbus_schemas.bus.progress import Checkpoint, Progress
from toolbus_schemas.bus.records import Hole, KafkaRecord, decode, whole_batches
from toolbus_schemas.bus.wire import Fetch, Fetched

WAIT_SECONDS = 0.1
# A broker is asked for more while less than this much of what it sent is unread.
_AHEAD_BYTES = 1024 * 1024
_RESPONSE_BYTES = 2 * 1024 * 1024
_PARTITION_BYTES = 512 * 1024
_POLL_MS = 500
_FETCH = Lane("fetch", 10)


class Cursor:
    """The reader's place in one partition. With `progress`, it hands out only what is not finished."""

    def __init__(
        self, partition: int, position: int, stop: int = sys.maxsize, progress: Progress | None = None
    ) -> None:
        self.partition = partition
        self.position = position
        self.stop = stop
        self.progress = progress
        self.end = position
        self.leader: Address | None = None
        # When Kafka last gave an answer for it that a restart could not better.
        self.heard_at = time.monotonic()
        self.unread: deque[tuple[Iterator[KafkaRecord], int]] = deque()
        self.unread_bytes = 0

    @property
    def unfinished(self) -> set[int] | None:
        return self.progress.unfinished if self.progress else None

    def take(self, limit: int) -> list[KafkaRecord]:
        source, size = self.unread[0]
        records = list(islice(source, limit))
        if len(records) < limit:
            self.unread.popleft()
            self.unread_bytes -= size
        if self.progress is not None and records:
            admitted = self.progress.admit([record.offset for record in records])
            if len(admitted) < len(records):
                wanted = set(admitted)
                return [record for record in records if record.offset in wanted]
        return records

    def move_to(self, offset: int) -> None:
        self.position = self.progress.wanted(offset) if self.progress else offset

    def start_over(self, earliest: int) -> None:
        """The log is shorter than it was, so its offsets now mean other records."""
        self.unread.clear()
        self.unread_bytes = 0
        self.progress = self.progress and Progress(Checkpoint(earliest))
        self.move_to(earliest)

    def skip_to(self, offset: int) -> None:
        if self.progress and self.position < offset:
            self.progress.skip([(self.position, offset)])
        self.move_to(offset)


class Reader:
    def __init__(self, cluster: Cluster, topic: str, holes: bool = False) -> None:
        self.cursors: dict[int, Cursor] = {}
        self._holes = holes
        self._cluster = cluster
        self._topic = topic
        self._loop = asyncio.get_running_loop()
        self._turns: deque[Cursor] = deque()
        self._fetchers: dict[Address, Worker] = {}
        self._full: set[Address] = set()
        self._router = Worker(self._find_leaders)
        self._waiters: set[asyncio.Future[None]] = set()
        self._warnings = Warnings()

    def follow(self, cursors: Iterable[Cursor]) -> None:
        """Read these from now on, and no others."""
        self.cursors = {cursor.partition: cursor for cursor in cursors}
        self._turns = deque(cursor for cursor in self.cursors.values() if cursor.unread)
        self._router.wake()
        for fetcher in self._fetchers.values():
            fetcher.wake()

    def take(self, limit: int) -> list[KafkaRecord]:
        """Up to `limit` of the records at hand, the partitions taking turns."""
        records: list[KafkaRecord] = []
        turns = self._turns
        while turns and (room := limit - len(records)) > 0:
            share = -(-room // len(turns))
            cursor = turns.popleft()
            records += cursor.take(share)
            if cursor.unread:
                turns.append(cursor)
        if self._full:
            for leader in [leader for leader in self._full if self._has_room(leader)]:
                self._full.remove(leader)
                self._fetchers[leader].wake()
        return records

    async def wait(self) -> None:
        """Until records arrive, or a short time has passed."""
        waiter = self._loop.create_future()
        self._waiters.add(waiter)
        timer = self._loop.call_later(WAIT_SECONDS, self._wake_waiters)
        try:
            await waiter
        finally:
            timer.cancel()
            self._waiters.discard(waiter)

    async def fetch(self, limit: int) -> list[KafkaRecord]:
        if records := self.take(limit):
            return records
        await self.wait()
        return self.take(limit)

    async def close(self) -> None:
        self.follow([])
        await cancel(self._router.task, *(fetcher.task for fetcher in self._fetchers.values()))

    def _wake_waiters(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _led_by(self, leader: Address) -> list[Cursor]:
        return [c for c in self.cursors.values() if c.leader == leader and c.position < c.stop]

    def _has_room(self, leader: Address) -> bool:
        return sum(cursor.unread_bytes for cursor in self._turns if cursor.leader == leader) < _AHEAD_BYTES

    def _lose_leader(self, cursors: Iterable[Cursor]) -> None:
        for cursor in cursors:
            cursor.leader = None
        self._loop.call_later(RETRY_SECONDS, self._router.wake)

    async def _find_leaders(self) -> None:
        if all(cursor.leader for cursor in self.cursors.values()):
            return
        leaders: dict[int, Address | None] = {}
        try:
            with suppress(Unavailable):
                leaders = await self._cluster.leaders(self._topic)
        except Undeliverable as error:
            self._warnings.say(str(error))
        for cursor in self.cursors.values():
            if cursor.leader is None and cursor.partition in leaders:
                leader = cursor.leader = leaders[cursor.partition]
                if leader is None:
                    cursor.heard_at = time.monotonic()
                    continue
                if leader not in self._fetchers:
                    self._fetchers[leader] = Worker(partial(self._poll, leader))
                self._fetchers[leader].wake()
        if not all(cursor.leader for cursor in self.cursors.values()):
            await asyncio.sleep(RETRY_SECONDS)
            self._router.wake()

    async def _poll(self, leader: Address) -> None:
        while cursors := self._led_by(leader):
            try:
                if not self._has_room(leader):
                    self._full.add(leader)
                    return
                await self._fetch(leader, cursors)
            except Unavailable:
                self._lose_leader(cursors)
            # The caller sees what arrived before time is spent on the next request.
            await asyncio.sleep(0)

    async def watch_ends(self) -> None:
        """Learn where the partitions end that are not being fetched, because the caller is behind."""
        for leader in list(self._full):
            cursors = self._led_by(leader)
            try:
                ends = await self._cluster.offsets(
                    self._topic, {c.partition: leader for c in cursors}, LATEST
                )
            except Unavailable:
                self._lose_leader(cursors)
                continue
            for cursor in cursors:
                cursor.end, cursor.heard_at = ends[cursor.partition], time.monotonic()

    async def _fetch(self, leader: Address, cursors: list[Cursor]) -> None:
        asked = {cursor.partition: (cursor, cursor.position) for cursor in cursors}
        offsets = [(cursor.partition, cursor.position) for cursor in cursors]
        request = Fetch(self._topic, offsets, _POLL_MS, _RESPONSE_BYTES, _PARTITION_BYTES)
        response: Fetched = await self._cluster.send(leader, request, _FETCH)
        if response.code:
            raise Unavailable(codes.name(response.code))
        now = time.monotonic()
        for number, code, end, data in response.partitions:
            cursor, position = asked[number]
            if self.cursors.get(number) is not cursor or cursor.position != position:
                continue
            if code == codes.NONE:
                cursor.end, cursor.heard_at = end, now
                if data:
                    self._store(cursor, data)
            elif code == codes.OFFSET_OUT_OF_RANGE:
                await self._restart(cursor, leader)
            else:
                if code == codes.TOPIC_FORBIDDEN:
                    self._warnings.say(str(refusal(self._topic, code)))
                self._lose_leader([cursor])
        if response.throttle_ms:
            for cursor in cursors:
                cursor.heard_at = now + response.throttle_ms / 1000
            await self._cluster.wait_out_quota("fetch", response.throttle_ms)

    def _store(self, cursor: Cursor, data: bytes) -> None:
        batches, damaged = whole_batches(data)
        if damaged:
            self._warnings.say(f"Partition {cursor.partition} of {self._topic} has a damaged batch.")
            self._lose_leader([cursor])
        if not batches:
            return
        wanted = range(cursor.position, cursor.stop)
        records = decode(batches, self._topic, cursor.partition, wanted, cursor.unfinished)
        self._queue(cursor, records, len(data), batches[-1].next_offset)
        # A broker fills its answer in the order asked, so who was served goes last.
        self.cursors[cursor.partition] = self.cursors.pop(cursor.partition)

    def _queue(self, cursor: Cursor, records: Iterator[KafkaRecord], size: int, next_offset: int) -> None:
        if not cursor.unread:
            self._turns.append(cursor)
        cursor.unread.append((records, size))
        cursor.unread_bytes += size
        cursor.move_to(next_offset)
        self._wake_waiters()

    async def _restart(self, cursor: Cursor, leader: Address) -> None:
        number = cursor.partition
        earliest = (await self._cluster.offsets(self._topic, {number: leader}, EARLIEST))[number]
        if cursor.position:
            self._warnings.say(
                f"Partition {number} of {self._topic} no longer has offset {cursor.position}, "
                f"so it is read from {earliest}. Records may have outlived the topic's retention."
            )
        if earliest <= cursor.position:
            cursor.start_over(earliest)
            self._turns = deque(other for other in self._turns if other.unread)
            return
        if self._holes and self.cursors.get(number) is cursor:
            first, last = cursor.position, earliest - 1
            hole = Hole(self._topic, number, first, None, None, (), 0, cursor.unfinished, last)
            self._queue(cursor, iter([hole]), 0, first + 1)
        cursor.skip_to(earliest)


async def check_readable(cluster: Cluster, topic: str) -> dict[int, Address | None]:
    """The topic's leaders. Whoever may write a topic can describe it, so only a fetch proves more."""
    leaders = await cluster.leaders(topic)
    for number, leader in leaders.items():
        if leader is not None:
            response: Fetched = await cluster.send(leader, Fetch(topic, [(number, sys.maxsize)], 0, 1, 1))
            if any(code == codes.TOPIC_FORBIDDEN for _, code, _, _ in response.partitions):
                raise Undeliverable(refusal(topic, codes.TOPIC_FORBIDDEN))
            return leaders
    raise Unavailable(f"No partition of {topic} has a leader. Check that the brokers are up.")
