"""Turning the bytes of a fetch into records."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.record.memory_records import MemoryRecords

from toolbus_schemas.bus import Headers


@dataclass(slots=True, eq=False)
class KafkaRecord:
    topic: str
    partition: int
    offset: int
    key: bytes | None = field(repr=False)
    value: bytes | None = field(repr=False)
    headers: Headers = field(repr=False)
    # Unix milliseconds, by the sender's clock.
    timestamp: int
    # In a group, the unfinished offsets of the assignment that this record came from.
    unfinished: set[int] | None = field(repr=False)


@dataclass(slots=True, eq=False)
class Hole(KafkaRecord):
    """Stands for the records that retention took unread. It has the first one's offset, and no value."""

    last: int


def whole_batches(data: bytes) -> tuple[list[Any], bool]:
    """The batches up to one that is cut off or damaged, and whether one was damaged."""
    found: list[Any] = []
    records = MemoryRecords(data)
    try:
        while (batch := records.next_batch()) is not None:
            if not batch.validate_crc():
                return found, True
            found.append(batch)
    except CorruptRecordException:
        return found, True
    return found, False


def decode(
    batches: list[Any], topic: str, partition: int, wanted: range, unfinished: set[int] | None
) -> Iterator[KafkaRecord]:
    """The records with offsets in `wanted`, decoded only as they are asked for."""
    start, stop = wanted.start, wanted.stop
    for batch in batches:
        if batch.is_control_batch:
            continue
        offset = batch.base_offset - 1
        try:
            for record in batch:
                offset = record.offset
                if start <= offset < stop:
                    yield KafkaRecord(
                        topic,
                        partition,
                        offset,
                        record.key,
                        record.value,
                        record.headers,
                        record.timestamp,
                        unfinished,
                    )
        except Exception:
            # Its sender wrote it so. Records with no value get reported, and the partition moves on.
            for lost in range(max(start, offset + 1), min(stop, batch.next_offset)):
                yield KafkaRecord(topic, partition, lost, None, None, (), batch.max_timestamp, unfinished)
