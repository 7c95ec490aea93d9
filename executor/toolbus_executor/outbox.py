"""Results, audit events and dead letters go out in batches. A record is finished once Kafka has them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from toolbus_schemas import topics
from toolbus_schemas.audit import AUDIT_EVENT, AuditEvent, Chain
from toolbus_schemas.bus import BusError, Publisher, Record
from toolbus_schemas.events import DEAD_LETTER, EXCERPT_BYTES, DeadLetter
from toolbus_schemas.keys import KeyFile, Keys

log = logging.getLogger("toolbus")

_BATCH_BYTES = 400_000


@dataclass(slots=True)
class _Batch:
    events: list[bytes] = field(default_factory=list)
    size: int = 0
    records: list[Record] = field(default_factory=list)
    # Each delivery, and the events whose results it carries.
    deliveries: dict[asyncio.Future[bool], list[AuditEvent]] = field(default_factory=dict)


class Outbox:
    def __init__(
        self,
        publisher: Publisher,
        fleet: str,
        keys: KeyFile | Keys,
        clock: Callable[[], float],
        audit_partitions: int,
        finish: Callable[[Record], None],
    ) -> None:
        self._publisher, self._fleet, self._keys, self._clock = publisher, fleet, keys, clock
        self._finish = finish
        self._chain = Chain(fleet)
        self._partition = int(self._chain.id, 16) % audit_partitions
        self._loop = asyncio.get_running_loop()
        self._batch: _Batch | None = None
        self._confirming: set[asyncio.Task[None]] = set()
        # Set if the audit topic refuses events. Nothing may run without them.
        self.failure: BusError | None = None

    def add(
        self, event: AuditEvent, record: Record | None = None, result: asyncio.Future[bool] | None = None
    ) -> None:
        """Audit the event. The record is finished after that, and after its result's delivery."""
        batch = self._batch
        if batch is None:
            batch = self._batch = _Batch()
            self._loop.call_soon(self._flush)
        framed = AUDIT_EVENT.encode(event)
        batch.events.append(framed)
        batch.size += len(framed)
        if record is not None:
            batch.records.append(record)
        if result is not None:
            batch.deliveries.setdefault(result, []).append(event)
        if batch.size > _BATCH_BYTES:
            self._flush()

    def dead_letter(self, event: AuditEvent, record: Record) -> None:
        raw = record.value or b""
        letter = DeadLetter(
            time=event["time"],
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            reason=event["reason"],
            size=len(raw),
            excerpt=raw[:EXCERPT_BYTES],
        )
        self.add(
            event, record, self._publisher.send(topics.dead(self._fleet), 0, None, DEAD_LETTER.encode(letter))
        )

    async def flushed(self) -> None:
        self._flush()
        while self._confirming:
            await asyncio.wait(self._confirming)

    def close(self) -> None:
        """End the chain, which proves that nothing is missing from its tail."""
        self._flush()
        self._sign([], last=True)
        for task in self._confirming:
            task.cancel()

    def _flush(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            task = self._loop.create_task(self._confirm(batch, self._sign(batch.events)))
            self._confirming.add(task)
            task.add_done_callback(self._confirming.discard)

    def _sign(self, events: list[bytes], last: bool = False) -> asyncio.Future[bool]:
        value = self._chain.sign(events, self._keys.current().active("audit"), self._clock(), last)
        return self._publisher.send(
            topics.audit(self._fleet), self._partition, self._chain.id.encode(), value
        )

    async def _confirm(self, batch: _Batch, audited: asyncio.Future[bool]) -> None:
        if not await asyncio.shield(audited):
            self.failure = BusError(
                f"Kafka refuses audit events: check {topics.audit(self._fleet)} and its ACLs."
            )
            return
        lost = [
            event
            for delivery, events in batch.deliveries.items()
            if not (delivery.result() if delivery.done() else await asyncio.shield(delivery))
            for event in events
        ]
        if not lost:
            for record in batch.records:
                self._finish(record)
            return
        log.warning("%d answers cannot be delivered: their topic is missing or forbidden.", len(lost))
        again = [AUDIT_EVENT.encode(event | {"decision": "undelivered"}) for event in lost]
        await self._confirm(_Batch(records=batch.records), self._sign(again))
