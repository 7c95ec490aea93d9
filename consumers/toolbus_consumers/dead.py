"""Reading the dead topic. Its records are not signed, and their excerpts come from anyone."""

from collections import OrderedDict, deque
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing

from toolbus_consumers.search import REMEMBERED
from toolbus_schemas import topics
from toolbus_schemas.bus import Record
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.events import DEAD_LETTER, EXCERPT_BYTES, HINTS, DeadLetter
from toolbus_schemas.framing import Rejected
from toolbus_schemas.settings import KafkaSettings

MEANINGS = HINTS | {
    "not_avro": "it is not a toolbus record",
    "unknown_fingerprint": "it is Avro, but not a call of this version of toolbus",
    "malformed": "it starts like a call, but cannot be decoded",
    "unreadable_letter": "this record of the dead topic itself cannot be decoded",
}


def place(letter: DeadLetter) -> str:
    """Where the record stands. Its audit event has this as its call id."""
    return f"{letter['topic']}:{letter['partition']}:{letter['offset']}"


def meaning(letter: DeadLetter) -> str:
    return MEANINGS.get(letter["reason"], "")


async def letters(settings: KafkaSettings, since: float | None = None) -> AsyncGenerator[DeadLetter]:
    async with aclosing(KafkaBus(settings).scan(topics.dead(settings.fleet), since)) as scan:
        async for records in scan:
            for record in records:
                yield _decode(record, record.timestamp)


async def latest(
    found: AsyncIterable[DeadLetter], reason: str | None, limit: int
) -> tuple[list[DeadLetter], int]:
    """The last `limit` letters with that reason, and how many there were in all."""
    kept: deque[DeadLetter] = deque()
    seen: OrderedDict[str, None] = OrderedDict()  # a record can be reported twice
    count = 0
    async for letter in found:
        if reason in (None, letter["reason"]) and (name := place(letter)) not in seen:
            count += 1
            seen[name] = None
            kept.append(letter)
            if count > limit:
                kept.popleft()
                if count > REMEMBERED:
                    seen.popitem(last=False)
    return list(kept), count


def _decode(record: Record, time: int) -> DeadLetter:
    value = record.value or b""
    letter: DeadLetter
    try:
        letter = DEAD_LETTER.decode(value)
    except Rejected:
        letter = DeadLetter(
            time=time,
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            reason="unreadable_letter",
            size=len(value),
            excerpt=value,
        )
    letter["topic"], letter["reason"] = letter["topic"][:249], letter["reason"][:64]
    letter["excerpt"] = letter["excerpt"][:EXCERPT_BYTES]
    return letter
