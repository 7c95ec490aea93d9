"""Results, audit events and dead letters go out in batches. A record is finished once Kafka has them."""

import asyncio
import logging
from collections.abc import Callable

from toolbus_schemas import topics
from toolbus_schemas.audit import AUDIT_EVENT, AuditEvent, Chain
from toolbus_schemas.bus import BusError, Headers, Publisher, Record
from toolbus_schemas.events import DEAD_LETTER, EXCERPT_BYTES, DeadLetter, encode_result
from toolbus_schemas.keys import KeyFile, Keys

from .auditing import undelivered_event
from .calls import Call

log = logging.getLogger("toolbus")

_BATCH_BYTES = 400_000
_AWAITED_SECONDS = 60  # after its deadline no client waits for a result, even with a slow clock

# An encoded audit event, the record that it finishes, and the delivery of what was sent in answer.
_Entry = tuple[bytes, Record | None, asyncio.Future[bool] | None]


class Outbox:
    def __init__(
        self,
        publisher: Publisher,
        fleet: str,
        keys: KeyFile | Keys,
        clock: Callable[[], float],
        audit_partitions: int,
        finish: Callable[[list[Record]], None],
    ) -> None:
        self._publisher, self._fleet, self._keys, self._clock = publisher, fleet, keys, clock
        self._finish = finish
        self._chain = Chain(fleet)
        self._partition = int(self._chain.id, 16) % audit_partitions
        self._loop = asyncio.get_running_loop()
        self._answers: list[tuple[Call, bytes, Headers, bytes]] = []
        self._entries: list[_Entry] = []
        self._confirming: set[asyncio.Task[None]] = set()
        # Set if the audit topic refuses events. Nothing may run without them.
        self.failure: BusError | None = None

    def answer(self, call: Call, outcome: bytes, headers: Headers, event: bytes) -> None:
        """Send the result and audit the event, in one request with the others of this turn of the loop."""
        if not (self._answers or self._entries):
            self._loop.call_soon(self._flush)
        self._answers.append((call, outcome, headers, event))

    def add(
        self, event: AuditEvent, record: Record | None = None, delivery: asyncio.Future[bool] | None = None
    ) -> None:
        """Audit the event. The record is finished after that, and after the delivery."""
        if not (self._answers or self._entries):
            self._loop.call_soon(self._flush)
        self._entries.append((AUDIT_EVENT.encode(event), record, delivery))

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
        answers, entries, self._answers, self._entries = self._answers, self._entries, [], []
        now = self._clock()
        for call, outcome, headers, event in answers:
            caller, call_id = call.caller, call.id.encode()
            sealed = encode_result(call.envelope, caller.key, call_id, outcome)
            expires = max(call.deadline / 1000, now) + _AWAITED_SECONDS
            delivery = self._publisher.send(
                caller.topic, call.reply_partition, call_id, sealed, headers, expires
            )
            entries.append((event, call.record, delivery))
            call.record = None
        self._audit(entries)

    def _audit(self, entries: list[_Entry]) -> None:
        events = [event for event, _, _ in entries]
        # A hostile call can make its event large, and Kafka takes only so much in one record.
        count = max(_BATCH_BYTES // max(map(len, events), default=1), 1)
        for first in range(0, len(events), count):
            audited = self._sign(events[first : first + count])
            task = self._loop.create_task(self._confirm(entries[first : first + count], audited))
            self._confirming.add(task)
            task.add_done_callback(self._confirming.discard)

    def _sign(self, events: list[bytes], last: bool = False) -> asyncio.Future[bool]:
        value = self._chain.sign(events, self._keys.current().active("audit"), self._clock(), last)
        return self._publisher.send(
            topics.audit(self._fleet), self._partition, self._chain.id.encode(), value
        )

    async def _confirm(self, entries: list[_Entry], audited: asyncio.Future[bool]) -> None:
        if not await asyncio.shield(audited):
            self.failure = BusError(
                f"Kafka refuses audit events: check {topics.audit(self._fleet)} and its ACLs."
            )
            return
        # One partition that is slow to acknowledge must not hold back the records answered on others.
        while entries := self._settle(entries):
            deliveries = {delivery for _, _, delivery in entries if delivery}
            await asyncio.wait(deliveries, return_when=asyncio.FIRST_COMPLETED)

    def _settle(self, entries: list[_Entry]) -> list[_Entry]:
        """Finish what was delivered, and audit what never will be. Gives the rest."""
        deliveries = {delivery for _, _, delivery in entries if delivery}
        undone = {delivery for delivery in deliveries if not (delivery.done() and delivery.result())}
        self._finish([record for _, record, delivery in entries if record and delivery not in undone])
        if not undone:
            return []
        failed = {delivery for delivery in undone if delivery.done()}
        lost: list[_Entry] = [
            (undelivered_event(event), record, None) for event, record, sent in entries if sent in failed
        ]
        if lost:
            log.warning(
                "%d answers cannot be delivered: their topic is missing, forbidden or down.", len(lost)
            )
            self._audit(lost)
        undone -= failed
        return [entry for entry in entries if entry[2] in undone]
