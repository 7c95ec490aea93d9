import asyncio
import logging
import time

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.admin import NewTopic

from tests.bus.helpers import deliver, numbered, values
from tests.fleet import until
from toolbus.local.ports import free_port
from toolbus_schemas.bus import MAX_RECORD_BYTES, BusError, Undeliverable
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.settings import KafkaSettings


async def test_an_ordinary_consumer_reads_what_was_sent(fleet):
    publisher = await fleet.publisher()
    assert await publisher.send(fleet.calls, 1, b"key", b"value", (("traceparent", b"00-1"),))

    async with AIOKafkaConsumer(
        fleet.calls, bootstrap_servers=fleet.settings.kafka, auto_offset_reset="earliest"
    ) as consumer:
        record = await consumer.getone()
    assert (record.partition, record.key, record.value) == (1, b"key", b"value")
    assert record.headers == (("traceparent", b"00-1"),)


async def test_records_of_one_turn_share_a_batch(fleet):
    publisher = await fleet.publisher()
    batches = {publisher.send(fleet.calls, 0, None, value) for value in numbered(range(500))}
    assert [await batch for batch in batches] == [True]


async def test_order_holds_across_batches_and_turns(fleet):
    publisher = await fleet.publisher()
    payloads = [value.ljust(3000) for value in numbered(range(2000))]
    for index, payload in enumerate(payloads):
        last = publisher.send(fleet.calls, 0, None, payload)
        if index % 300 < 20:
            await asyncio.sleep(0)
    assert await last
    assert values(await fleet.scan(fleet.calls)) == payloads


async def test_the_largest_record_passes_and_a_larger_one_fails_alone(fleet):
    publisher = await fleet.publisher()
    payloads = [b"before", bytes(MAX_RECORD_BYTES + 1), bytes(MAX_RECORD_BYTES), b"after"]
    sent = [publisher.send(fleet.calls, 0, None, payload) for payload in payloads]
    assert await asyncio.gather(*sent) == [True, False, True, True]
    assert values(await fleet.scan(fleet.calls)) == [payloads[0], *payloads[2:]]


async def test_a_batch_too_large_for_its_topic_is_split_and_the_partition_lives_on(fleet):
    topic = f"{fleet.settings.fleet}.small"
    async with fleet.admin() as admin:
        await admin.create_topics([NewTopic(topic, 1, 1, topic_configs={"max.message.bytes": "5000"})])
    await until(lambda: exists(fleet, topic))
    publisher = await fleet.publisher()
    payloads = [value.ljust(1000) for value in numbered(range(40))]

    await deliver(publisher, topic, 0, payloads)
    (together,) = {publisher.send(topic, 0, None, bytes(6000)) for _ in range(2)}
    assert not await together
    assert "refused" in publisher.refusals[together]
    await deliver(publisher, topic, 0, [b"after"])
    assert values(await fleet.scan(topic)) == [*payloads, b"after"]


async def exists(fleet, topic):
    try:
        await fleet.scan(topic)
    except Undeliverable:
        return False
    return True


async def test_a_missing_topic_or_partition_fails_only_its_own_batches(fleet, caplog):
    publisher = await fleet.publisher()
    targets = [
        (fleet.results, 0),
        ("x" * 40_000, 0),
        (fleet.calls, 2),
        (fleet.calls, -1),
        (fleet.calls, 0),
    ]
    for _ in range(3):
        sent = [publisher.send(topic, partition, None, b"x") for topic, partition in targets]
        assert await asyncio.gather(*sent) == [False, False, False, False, True]
    with pytest.raises(Undeliverable, match="toolbus topics apply --service research"):
        await publisher.partitions(fleet.results)
    assert len(caplog.records) == 3


async def test_topics_that_appear_or_grow_are_found(fleet):
    publisher = await fleet.publisher()
    assert await publisher.partitions(fleet.calls) == 2
    assert not await publisher.send(fleet.results, 0, None, b"early")

    await fleet.apply(partitions=3, services=["research"])
    assert await publisher.send(fleet.results, 0, None, b"late")
    assert await publisher.send(fleet.calls, 2, None, b"grown")
    assert await publisher.partitions(fleet.calls) == 3


async def test_a_batch_expires_only_with_its_last_record(fleet):
    publisher = await fleet.publisher()
    assert not await publisher.send(fleet.calls, 0, None, b"stale", expires=time.time() - 1)
    publisher.send(fleet.calls, 0, None, b"fresh", expires=time.time() + 600)
    assert await publisher.send(fleet.calls, 0, None, b"beside it", expires=time.time() - 1)
    assert values(await fleet.scan(fleet.calls)) == [b"fresh", b"beside it"]


async def test_close_delivers_what_is_queued_and_leaves_no_task(fleet):
    tasks = asyncio.all_tasks()
    publisher = await fleet.publisher()
    assert await publisher.reachable()
    queued = publisher.send(fleet.calls, 0, None, b"last")
    await publisher.close()
    assert queued.result() is True
    assert await publisher.send(fleet.calls, 0, None, b"too late") is False
    await until(lambda: asyncio.all_tasks() == tasks)


async def test_debug_logs_hold_no_values(fleet, caplog):
    with caplog.at_level(logging.DEBUG):
        await deliver(await fleet.publisher(), fleet.calls, 0, [b"hush-hush"])
        assert values(await fleet.scan(fleet.calls)) == [b"hush-hush"]
    assert "hush" not in caplog.text


async def test_opening_names_the_server_that_is_down(kafka):
    dead = f"127.0.0.1:{free_port()}"
    with pytest.raises(BusError, match=f"{dead}: connection refused. Check TOOLBUS_KAFKA"):
        await KafkaBus(KafkaSettings(kafka=dead)).publisher()

    publisher = await KafkaBus(KafkaSettings(kafka=f"{dead},{kafka.bootstrap}")).publisher()
    assert await publisher.reachable()
    await publisher.close()
