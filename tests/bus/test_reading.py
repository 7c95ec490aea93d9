import asyncio
import time
from contextlib import aclosing

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from tests.bus.helpers import Fleet, deliver, numbered, read, values
from toolbus_schemas.bus import BusError
from toolbus_schemas.bus.records import decode, whole_batches


async def test_a_tail_reads_exactly_what_follows_its_opening(fleet):
    publisher = await fleet.publisher()
    for partition in (0, 1):
        await deliver(publisher, fleet.calls, partition, [b"old"])
    tail = await fleet.tail(fleet.calls)
    await deliver(publisher, fleet.calls, 1 - tail.partition, [b"elsewhere"])
    await deliver(publisher, fleet.calls, tail.partition, numbered(range(200)))

    assert values(await read(tail, 200)) == numbered(range(200))
    assert not await tail.fetch(64)


async def test_a_cancelled_fetch_loses_nothing(fleet):
    publisher, tail = await fleet.publisher(), await fleet.tail(fleet.calls)
    fetch = asyncio.create_task(tail.fetch(1))
    await asyncio.sleep(0)
    fetch.cancel()
    await deliver(publisher, fleet.calls, tail.partition, [b"kept"])
    assert values(await read(tail, 1)) == [b"kept"]


async def test_a_missing_results_topic_is_an_error_unless_it_may_be_created(fleet):
    with pytest.raises(BusError, match="toolbus topics apply --service research"):
        await fleet.tail(fleet.results)

    async with Fleet(fleet.settings.fleet, kafka=fleet.settings.kafka, create_topics=True) as dev:
        tails = await asyncio.gather(dev.tail(dev.results), dev.tail(dev.results))
        await deliver(await dev.publisher(), dev.results, tails[0].partition, [b"first"])
        assert values(await read(tails[0], 1)) == [b"first"]
        with pytest.raises(BusError, match="no topic"):
            await dev.tail(f"{dev.settings.fleet}.other")


async def test_a_scan_stops_at_the_ends_it_began_with(fleet):
    assert await fleet.scan(fleet.calls) == []
    publisher = await fleet.publisher()
    await deliver(publisher, fleet.calls, 0, [bytes(100_000)] * 40)
    await deliver(publisher, fleet.calls, 1, [b"other"])
    seen = []
    async for records in fleet.bus.scan(fleet.calls):
        seen += [(record.partition, record.offset) for record in records]
        await deliver(publisher, fleet.calls, 0, [b"later"])
    assert sorted(seen) == [*((0, offset) for offset in range(40)), (1, 0)]


async def test_a_scan_starts_at_a_time_and_can_follow(fleet):
    hour_ago = time.time() - 3600
    async with AIOKafkaProducer(bootstrap_servers=fleet.settings.kafka) as producer:
        for partition, value, at in [(0, b"old", -5), (0, b"new", 5), (1, b"old", -5)]:
            timestamp = int((hour_ago + at) * 1000)
            await producer.send_and_wait(fleet.calls, value, partition=partition, timestamp_ms=timestamp)
        assert values(await fleet.scan(fleet.calls, since=hour_ago)) == [b"new"]

        async with aclosing(fleet.bus.scan(fleet.calls, since=hour_ago, follow=True)) as scan:
            assert values(await anext(scan)) == [b"new"]
            await producer.send_and_wait(fleet.calls, b"live", partition=1)
            assert values(await anext(scan)) == [b"live"]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_other_producers_may_compress(fleet, codec):
    async with AIOKafkaProducer(bootstrap_servers=fleet.settings.kafka, compression_type=codec) as producer:
        await producer.send_and_wait(fleet.calls, b"a" * 5000, headers=[("empty", None)])
    [record] = await fleet.scan(fleet.calls)
    assert (record.value, record.headers) == (b"a" * 5000, [("empty", None)])


def batch_of(*headers):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 10_000)
    for offset, name in enumerate(headers):
        builder.append(offset, None, None, b"value", [(name, b"")])
    return bytes(builder.build())


def test_a_cut_off_batch_is_not_damage_but_a_changed_byte_is():
    data = batch_of("one")
    batches, damaged = whole_batches(data + data[:-3])
    assert (len(batches), damaged) == (1, False)
    assert whole_batches(data.replace(b"value", b"VALUE")) == ([], True)


def test_records_that_cannot_be_decoded_come_out_with_no_value():
    batch = DefaultRecordBatch(batch_of("one", "two", "six").replace(b"two", b"\xff\xfe\xfd"))
    records = list(decode([batch], "topic", 0, range(100), None))
    assert [(record.offset, record.value) for record in records] == [(0, b"value"), (1, None), (2, None)]
