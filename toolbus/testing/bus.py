"""A bus in memory: one partition for each topic, and one reader for each."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from toolbus_schemas.bus import Headers, Record


class MemoryRecord(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes
    headers: Headers


class MemoryReader:
    """Serves as a group and as a tail."""

    partition = 0

    def __init__(self, readers: list[MemoryReader]) -> None:
        self._readers = readers
        self._unread: deque[MemoryRecord] = deque()
        self._arrived = asyncio.Event()
        self.unfinished: set[int] = set()
        readers.append(self)

    def deliver(self, record: MemoryRecord) -> None:
        self._unread.append(record)
        self.unfinished.add(record.offset)
        self._arrived.set()

    async def fetch(self, limit: int) -> Sequence[Record]:
        if not self._unread or not limit:
            self._arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.02):
                    await self._arrived.wait()
        return [self._unread.popleft() for _ in range(min(limit, len(self._unread)))]

    def finish(self, record: Record) -> None:
        self.unfinished.discard(record.offset)

    def lag(self) -> int:
        return len(self.unfinished)

    def stuck(self) -> bool:
        return False

    def refused(self) -> bool:
        return False

    async def close(self) -> None:
        self._readers.remove(self)


class MemoryBus:
    """It is its own publisher."""

    def __init__(self) -> None:
        self.records: defaultdict[str, list[MemoryRecord]] = defaultdict(list)
        self.refusals: dict[asyncio.Future[bool], str] = {}
        self._readers: defaultdict[str, list[MemoryReader]] = defaultdict(list)

    async def publisher(self) -> MemoryBus:
        return self

    async def group(self, topic: str, name: str) -> MemoryReader:
        return MemoryReader(self._readers[topic])

    async def tail(self, topic: str) -> MemoryReader:
        return MemoryReader(self._readers[topic])

    async def partitions(self, topic: str) -> int:
        return 1

    def send(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes,
        headers: Headers = (),
        expires: float | None = None,
    ) -> asyncio.Future[bool]:
        record = MemoryRecord(topic, 0, len(self.records[topic]), key, value, headers)
        self.records[topic].append(record)
        for reader in self._readers[topic]:
            reader.deliver(record)
        acknowledged = asyncio.get_running_loop().create_future()
        acknowledged.set_result(True)
        return acknowledged

    async def reachable(self) -> bool:
        return True

    async def close(self) -> None:
        """There is no connection to close."""
