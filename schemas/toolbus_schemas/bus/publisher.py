"""Sending records: batches for each partition, one request in flight for each broker, retries in order.

A partition with queued batches is in exactly one place: due at its leader, in flight, or waiting
for a leader. Only its first batch is ever sent, which keeps the order. Readers drop duplicates,
so there is no producer id or sequence that a failure could break.
"""

import asyncio
import math
import time
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from toolbus_schemas.bus import MAX_RECORD_BYTES, Headers, Undeliverable, codes
from toolbus_schemas.bus.cluster import (
    RETRY_SECONDS,
    Address,
    Cluster,
    Lane,
    Layout,
    Unavailable,
    Warnings,
    Worker,
    cancel,
    refusal,
)
from toolbus_schemas.bus.wire import Produce

# A larger record travels alone, so that its refusal is not that of its neighbours.
BATCH_BYTES = 256 * 1024
CLOSE_SECONDS = 5.0
_REQUEST_BYTES = 4 * 1024 * 1024
_PRODUCE = Lane("produce", 10)
_REPLICATION_MS = 8000
# How long `partitions` believes that a topic exists as it was, or that it does not.
_FOUND_SECONDS, _REFUSED_SECONDS = 5.0, 1.0
# A broker that is catching up may deny a topic for a moment. One that was seen gets this long to return.
_VANISHED_SECONDS = 3.0
_FILLING_SECONDS = 1.0  # in an outage
_RECENT_SECONDS, _PROBE_SECONDS = 0.5, 2.0

_TOO_LARGE = (codes.MESSAGE_TOO_LARGE, codes.RECORD_LIST_TOO_LARGE)
_FINAL = (
    *_TOO_LARGE,
    codes.TOPIC_FORBIDDEN,
    codes.INVALID_TOPIC,
    codes.INVALID_RECORD,
    codes.INVALID_TIMESTAMP,
    codes.POLICY_VIOLATION,
)

_Partition = tuple[str, int]
_Refusals = WeakKeyDictionary[asyncio.Future[bool], str]


class _Batch:
    __slots__ = ("builder", "count", "data", "done", "expires", "opened")

    def __init__(self, done: asyncio.Future[bool], expires: float = 0.0) -> None:
        self.builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, BATCH_BYTES)
        self.count = 0
        self.data = b""
        self.done = done
        self.expires, self.opened = expires, time.time()

    def settle(self, delivered: bool) -> None:
        if not self.done.done():
            self.done.set_result(delivered)

    def halves(self, refusals: _Refusals) -> list[_Batch]:
        """The same records in two batches, which settle this one."""
        halves = [_Batch(self.done.get_loop().create_future(), self.expires) for _ in range(2)]
        for index, record in enumerate(DefaultRecordBatch(self.data)):
            half = halves[index >= self.count // 2]
            half.builder.append(half.count, record.timestamp, record.key, record.value, record.headers)
            half.count += 1
        both = asyncio.gather(*(half.done for half in halves))

        def settle(_: object) -> None:
            if all(half.done in refusals for half in halves):
                refusals[self.done] = refusals[halves[0].done]
            self.settle(all(both.result()))

        both.add_done_callback(settle)
        return halves


class KafkaPublisher:
    def __init__(self, cluster: Cluster) -> None:
        self.refusals: _Refusals = WeakKeyDictionary()
        self._cluster = cluster
        self._loop = asyncio.get_running_loop()
        self._queues: dict[_Partition, deque[_Batch]] = {}
        self._filling: dict[_Partition, _Batch] = {}
        self._due: defaultdict[Address, deque[_Partition]] = defaultdict(deque)
        self._senders: dict[Address, Worker] = {}
        self._leaderless: set[_Partition] = set()
        self._stale: set[str] = set()
        self._router = Worker(self._find_leaders)
        self._layouts: dict[str, tuple[Layout, float]] = {}
        self._vanished: dict[str, float] = {}
        self._probe: asyncio.Task[bool] | None = None
        self._warnings = Warnings()
        self._closed = False

    def send(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes,
        headers: Headers = (),
        expires: float | None = None,
    ) -> asyncio.Future[bool]:
        batch = self._filling.get((topic, partition))
        if batch is None or batch.builder.append(batch.count, None, key, value, [*headers]) is None:
            batch = _Batch(self._loop.create_future())
            if self._closed or len(value) > MAX_RECORD_BYTES:
                batch.settle(False)
                return batch.done
            batch.builder.append(0, None, key, value, [*headers])
            self._enqueue((topic, partition), batch)
        batch.count += 1
        if expires is None:
            batch.expires = math.inf
        elif expires > batch.expires:
            batch.expires = expires
        return batch.done

    async def partitions(self, topic: str) -> int:
        layout, until = self._layouts.get(topic) or (Layout({}), 0.0)
        if time.monotonic() >= until:
            if layout.leaders:
                # The old answer serves meanwhile, so an outage holds up no caller.
                self._layouts[topic] = layout, time.monotonic() + _FOUND_SECONDS
                self._stale.add(topic)
                self._router.wake()
            else:
                layout = (await self._look_up({topic}))[topic]
        if layout.refusal:
            raise Undeliverable(layout.refusal)
        if not layout.leaders:
            raise Unavailable(f"The topic {topic} has no partitions yet.")
        return len(layout.leaders)

    async def reachable(self) -> bool:
        if time.monotonic() - self._cluster.answered_at < _RECENT_SECONDS:
            return True
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._answers())
        probe = self._probe
        await asyncio.wait([probe], timeout=_PROBE_SECONDS)
        return probe.done() and not probe.cancelled() and probe.result()

    async def close(self) -> None:
        self._closed = True
        self._filling.clear()
        try:
            if self._queues:
                await asyncio.wait([queue[-1].done for queue in self._queues.values()], timeout=CLOSE_SECONDS)
        finally:
            for queue in self._queues.values():
                for batch in queue:
                    batch.settle(False)
            tasks = [worker.task for worker in (self._router, *self._senders.values())]
            await cancel(*tasks, *filter(None, [self._probe]))
            await self._cluster.aclose()

    async def _answers(self) -> bool:
        try:
            await self._cluster.metadata([])
        except Unavailable:
            return False
        return True

    def _enqueue(self, where: _Partition, batch: _Batch) -> None:
        self._filling[where] = batch
        if queue := self._queues.get(where):
            queue.append(batch)
        else:
            self._queues[where] = deque([batch])
            self._route(where)

    def _route(self, where: _Partition) -> None:
        known = self._layouts.get(where[0])
        leader = known[0].leaders.get(where[1]) if known else None
        if leader is None:
            self._await_leader(where)
            return
        if leader not in self._senders:
            self._senders[leader] = Worker(partial(self._produce, leader))
        self._due[leader].append(where)
        self._senders[leader].wake()

    def _await_leader(self, where: _Partition) -> None:
        self._leaderless.add(where)
        self._router.wake()

    def _retry(self, where: _Partition) -> None:
        # A record that can wait long must not keep those that would join its batch.
        last = self._queues[where][-1]
        if last.expires < math.inf and time.time() - last.opened > _FILLING_SECONDS:
            self._filling.pop(where, None)
        if self._drop_expired(where):
            self._loop.call_later(RETRY_SECONDS, self._await_leader, where)

    def _settle(self, where: _Partition, batches: list[_Batch], delivered: bool) -> bool:
        """Returns whether the partition has more batches."""
        queue = self._queues[where]
        for batch in batches:
            queue.remove(batch)
            batch.settle(delivered)
            if self._filling.get(where) is batch:
                del self._filling[where]
        if not queue:
            del self._queues[where]
        return bool(queue)

    def _refuse(self, where: _Partition, batches: list[_Batch], cause: str) -> bool:
        """Returns whether the partition has more batches."""
        self._warnings.say(f"Records were not delivered. {cause}")
        for batch in batches:
            self.refusals[batch.done] = cause
        return self._settle(where, batches, False)

    def _drop_expired(self, where: _Partition) -> bool:
        """Returns whether the partition has more batches."""
        now = time.time()
        return self._settle(where, [batch for batch in self._queues[where] if batch.expires < now], False)

    async def _produce(self, leader: Address) -> None:
        due = self._due[leader]
        topics: defaultdict[str, list[tuple[int, bytes]]] = defaultdict(list)
        size = 0
        while due and size < _REQUEST_BYTES:
            where = due.popleft()
            if self._drop_expired(where):
                batch = self._queues[where][0]
                if not batch.data:
                    batch.data = batch.builder.build()
                    if self._filling.get(where) is batch:
                        del self._filling[where]
                topics[where[0]].append((where[1], batch.data))
                size += len(batch.data)
        if due:
            self._senders[leader].wake()
        if not topics:
            return
        try:
            answers = await self._cluster.send(leader, Produce(topics, _REPLICATION_MS), _PRODUCE)
            throttle_ms = answers.throttle_ms
        except Unavailable:
            answers, throttle_ms = {}, 0
        for topic, parts in topics.items():
            for number, _ in parts:
                self._answered((topic, number), answers.get((topic, number)))
        if throttle_ms:
            await self._cluster.wait_out_quota("produce", throttle_ms)

    def _answered(self, where: _Partition, code: int | None) -> None:
        queue = self._queues[where]
        if code == codes.NONE:
            if self._settle(where, [queue[0]], True):
                self._route(where)
            return
        if code in _TOO_LARGE and queue[0].count > 1:
            queue.extendleft(reversed(queue.popleft().halves(self.refusals)))
            self._route(where)
        elif code in _FINAL:
            cause = refusal(where[0], code) or f"{where[0]} refused a batch: {codes.name(code)}."
            if self._refuse(where, [queue[0]], cause):
                self._route(where)
        else:
            if code == codes.NOT_ENOUGH_REPLICAS:
                self._warnings.say(f"Records wait: {where[0]} has too few replicas in sync.")
            self._retry(where)

    async def _find_leaders(self) -> None:
        waiting, self._leaderless = self._leaderless, set()
        topics, self._stale = self._stale | {topic for topic, _ in waiting}, set()
        layouts = {}
        with suppress(Unavailable):
            layouts = await self._look_up(topics) if topics else {}
        for where in waiting:
            topic, number = where
            leaders, cause = layouts.get(topic) or Layout({})
            if leaders.get(number):
                self._route(where)
            elif cause or (leaders and number not in leaders):
                self._refuse(where, list(self._queues[where]), cause or f"{topic} has no such partition.")
            else:
                self._retry(where)

    async def _look_up(self, topics: set[str]) -> dict[str, Layout]:
        layouts = await self._cluster.layouts(topics)
        now = time.monotonic()
        # Refusals are forgotten, so that names from bad records cannot pile up.
        self._layouts = {t: known for t, known in self._layouts.items() if known[0].leaders or known[1] > now}
        for topic, layout in layouts.items():
            seen = topic in self._layouts and self._layouts[topic][0].leaders
            if seen and layout.refusal and now - self._vanished.setdefault(topic, now) < _VANISHED_SECONDS:
                layouts[topic] = Layout({})
                continue
            self._vanished.pop(topic, None)
            self._layouts[topic] = layout, now + (_FOUND_SECONDS if layout.leaders else _REFUSED_SECONDS)
        return layouts
