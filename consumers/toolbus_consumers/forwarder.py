"""From the audit topic to one sink: verify, map, ship, and only then commit."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

from toolbus_consumers.batches import Checked, check_record, position
from toolbus_consumers.delivery import Delivery
from toolbus_consumers.findings import Finding, Kind
from toolbus_consumers.formats import Item
from toolbus_consumers.health import Health
from toolbus_consumers.links import Link, Links
from toolbus_consumers.parked import Parked, read_held
from toolbus_consumers.sinks import Sink
from toolbus_schemas import topics
from toolbus_schemas.bus import BusError, Group, Record, Undeliverable
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.bus.records import Hole
from toolbus_schemas.keys import KeyFile
from toolbus_schemas.settings import AuditSettings

log = logging.getLogger("toolbus.audit")

# Under the 1 MB that some Splunk servers take at once, with the sink's own framing.
DELIVERY_BYTES = 640_000
# At a trickle, this gathers events so that the sink is not asked for each.
LINGER_SECONDS = 0.2
DRAIN_SECONDS = 10
_FETCH_RECORDS = 32
_REPORT_SECONDS = 60
_KEY_SECONDS = 1.1  # a key file is read again after a second
_NO_POSITION = "and Kafka has no record that this group forwarded them, as is usual for a new --name"


class Forwarder:
    def __init__(self, settings: AuditSettings, group_name: str, sink: Sink, parked: Parked) -> None:
        self._fleet, self._group_name = settings.fleet, group_name
        self._key_file = KeyFile(settings.auditor_keys, "auditor")
        # They change only together with a new try of the held records, so that none is overtaken.
        self._keys = self._key_file.current()
        self._wait_for_keys_at = 0.0
        self._bus = KafkaBus(settings)
        self._links = Links(self._bus, self._key_file)
        self._sink, self._parked = sink, parked
        self._delivery = Delivery(sink, parked, settings.fleet)
        self._group: Group | None = None
        self.health = Health()
        # The next delivery, and those under way with the records that they finish.
        self._items: list[Item] = []
        self._records: list[Record] = []
        self._unknown: list[Record] = []
        self._bytes, self._due = 0, 0.0
        self._watch: list[asyncio.Task[None]] = []
        self._under_way: deque[tuple[asyncio.Task[int], list[Record], int]] = deque()

    async def run(self, stop: asyncio.Event) -> None:
        """Forward until `stop` is set. Raises `SinkError` or `BusError`; what is left stays uncommitted."""
        work = asyncio.create_task(self._forward(stop))
        stopped = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([work], timeout=DRAIN_SECONDS)
            if work.done():
                work.result()
        finally:
            tasks = [work, stopped, *self._watch, *(task for task, *_ in self._under_way)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if self._group:
                await self._group.close()
            await self._sink.close()

    async def _forward(self, stop: asyncio.Event) -> None:
        topic = topics.audit(self._fleet)
        group = self._group = await self._bus.group(topic, self._group_name, holes=True)
        self._watch.append(asyncio.create_task(self.health.follow(group)))
        log.info(
            "Forwarding %s as group %s, from where that group stopped. A new --name starts from the oldest.",
            topic,
            self._group_name,
        )
        await self._release_held()
        report_at = time.monotonic() + _REPORT_SECONDS
        while not stop.is_set():
            await self._follow_keys()
            for record in await group.fetch(_FETCH_RECORDS):
                await self._add(record, await self._check_patiently(record))
                self._records.append(record)
                if self._bytes >= DELIVERY_BYTES:
                    await self._ship()
            if self._records and time.monotonic() >= self._due:
                await self._ship()
            await self._settle(self._sink.window)
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + _REPORT_SECONDS
                log.info("Progress.", extra={"shipped": self.health.shipped, "lag": group.lag()})
            await asyncio.sleep(0)  # `fetch` does not yield while it has records at hand
        await self._ship()
        await self._settle(0)

    def _check(self, record: Record) -> Checked:
        if isinstance(record, Hole):
            # Kafka forgets a stopped group's position sooner than the events, so none proves nothing.
            when = "before they were forwarded" if record.offset else _NO_POSITION
            detail = f"offsets {record.offset} to {record.last} left the topic {when}"
            return Checked(None, [], [Finding(Kind.REMOVED, position(record), detail)])
        return check_record(record.value, position(record), self._keys, self._fleet)

    async def _check_patiently(self, record: Record) -> Checked:
        checked = self._check(record)
        if _needs_key(checked) and time.monotonic() >= self._wait_for_keys_at:
            # An executor may have read a new key a moment before this process does.
            await asyncio.sleep(_KEY_SECONDS)
            self._wait_for_keys_at = time.monotonic() + 20 * _KEY_SECONDS
            await self._follow_keys()
            return self._check(record)
        return checked

    async def _follow_keys(self) -> None:
        if self._keys is not self._key_file.current():
            self._keys = self._key_file.current()
            await self._release_held()

    async def _add(self, record: Record, checked: Checked) -> None:
        seal, events, findings = checked
        items: list[Item] = []
        if seal:
            link = await self._link(record, checked)
            findings = [*link.findings, *findings]
            if not link.copy:
                items = self._sink.format.batch(seal, events)
        elif _needs_key(checked):
            self._unknown.append(record)
        if findings:
            # The batch's own time, so that the same alert raised again lands in the same index.
            items += self._alerts(findings, seal.head["time"] if seal else int(time.time() * 1000))
        if not self._records:
            self._due = time.monotonic() + LINGER_SECONDS
        self._items += items
        self._bytes += sum(len(item.body) for item in items) if seal else len(record.value or b"") + 1000

    def _alerts(self, findings: list[Finding], when: int) -> list[Item]:
        log.error("%d alert(s). The first: %s", len(findings), findings[0])
        self.health.alerts += len(findings)
        return [self._sink.format.alert(finding, self._fleet, when) for finding in findings]

    async def _link(self, record: Record, checked: Checked) -> Link:
        assert checked.seal
        while True:
            try:
                return await self._links.follow(checked.seal, record, intact=not checked.findings)
            except Undeliverable:
                raise
            except BusError as error:
                log.warning("Cannot look for the batch before %s yet: %s", position(record), error)
                await asyncio.sleep(1)

    async def _ship(self) -> None:
        await self._settle(self._sink.window - 1)
        if self._unknown:
            await asyncio.to_thread(self._parked.hold, self._unknown)
        task = asyncio.create_task(self._delivery.deliver(self._items))
        self._under_way.append((task, self._records, len(self._items)))
        self._items, self._records, self._unknown, self._bytes = [], [], [], 0
        await asyncio.sleep(0)

    async def _settle(self, most: int) -> None:
        """Finish what was delivered, in order, until at most this many deliveries are under way."""
        assert self._group
        while self._under_way and (len(self._under_way) > most or self._under_way[0][0].done()):
            task, records, count = self._under_way[0]
            parked = await task
            self._under_way.popleft()
            self.health.shipped += count - parked
            self.health.alerts += parked
            for record in records:
                self._group.finish(record)

    async def _release_held(self) -> None:
        """Ship the records whose key has reached the key file since, and hold the others again."""
        await self._ship()
        for path in self._parked.held_files():
            with suppress(FileNotFoundError):  # another forwarder of the group was faster
                for record in read_held(path):
                    checked = self._check(record)
                    if checked.seal:
                        await self._add(record, checked)
                    elif _needs_key(checked):
                        self._unknown.append(record)
                        self._bytes += len(record.value)
                    if self._bytes >= DELIVERY_BYTES:
                        await self._ship()
                await self._ship()
                await self._settle(0)
                path.unlink()


def _needs_key(checked: Checked) -> bool:
    return checked.seal is None and checked.findings[0].kind is Kind.UNKNOWN_KEY
