import asyncio
import logging
import time

import pytest

from tests.bus.helpers import Fleet, deliver, numbered, read, read_until
from tests.fleet import until
from toolbus.local.servers import Kafka
from toolbus_schemas.bus import BusError
from toolbus_schemas.bus import group as group_module
from toolbus_schemas.bus import publisher as publisher_module


@pytest.fixture(scope="module")
def own_kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("outages")) as kafka:
        yield kafka
        kafka.kill()


@pytest.fixture
async def fleet(own_kafka, fleet_name):
    async with Fleet(fleet_name, kafka=own_kafka.bootstrap) as fleet:
        await fleet.apply(1, ["research"])
        yield fleet


async def unreachable(publisher):
    return not await publisher.reachable()


async def test_everything_carries_on_after_a_crash_and_each_cause_is_logged_once(fleet, own_kafka, caplog):
    caplog.set_level(logging.INFO)
    publisher, group, tail = await fleet.publisher(), await fleet.group(), await fleet.tail(fleet.results)
    await deliver(publisher, fleet.calls, 0, [b"before"])
    [before] = await read(group, 1)

    own_kafka.kill()
    try:
        await until(lambda: unreachable(publisher))
        group.finish(before)
        expiring = publisher.send(fleet.results, tail.partition, None, b"stale", expires=time.time() + 0.3)
        assert await expiring is False
        waiting = set()
        for value in numbered(range(5)):
            waiting.add(publisher.send(fleet.calls, 0, None, value))
            waiting.add(publisher.send(fleet.results, tail.partition, None, value))
            assert not await group.fetch(64)
            assert not await tail.fetch(64)
        assert await publisher.partitions(fleet.calls) == 1
        assert not any(batch.done() for batch in waiting)
        assert not group.stuck()
        with pytest.raises(BusError, match="connection refused"):
            await fleet.tail(fleet.results)
    finally:
        await asyncio.to_thread(own_kafka.start)

    assert all(await asyncio.gather(*waiting))
    assert await read_until(tail, b"4") == numbered(range(5))
    assert await read_until(group, b"4") == numbered(range(5))
    await group.close()
    assert (await fleet.state()).committed == {0: 1}
    lost, *other_causes, back = caplog.messages
    assert (lost[:13], back) == ("Kafka is lost", "Kafka is back.")
    assert all(line.startswith("Kafka is still lost") for line in other_causes)
    assert caplog.text.count("connection refused") == 1


async def test_a_record_that_can_wait_long_keeps_no_other_from_expiring(fleet, own_kafka, monkeypatch):
    monkeypatch.setattr(publisher_module, "_FILLING_SECONDS", 0)
    publisher, tail = await fleet.publisher(), await fleet.tail(fleet.results)

    def send(value, seconds):
        return publisher.send(fleet.results, tail.partition, None, value, expires=time.time() + seconds)

    own_kafka.kill()
    try:
        patient = send(b"patient", 600)
        await until(lambda: not publisher._filling)
        assert await send(b"hasty", 0.1) is False
        last = send(b"last", 600)
    finally:
        await asyncio.to_thread(own_kafka.start)

    assert await patient and await last
    assert await read_until(tail, b"last") == [b"patient", b"last"]


# Last in the file, since the broker is fenced for a moment after its thaw.
async def test_a_frozen_broker_is_noticed_and_does_not_hold_up_closing(fleet, own_kafka, monkeypatch):
    monkeypatch.setattr(publisher_module, "CLOSE_SECONDS", 0.3)
    monkeypatch.setattr(group_module, "CLOSE_SECONDS", 0.3)
    tasks = asyncio.all_tasks()
    publisher, group, tail = await fleet.publisher(), await fleet.group(), await fleet.tail(fleet.results)
    await deliver(publisher, fleet.calls, 0, [b"before"])

    own_kafka.nodes[0].freeze()
    try:
        await until(lambda: unreachable(publisher))
        unheard = publisher.send(fleet.calls, 0, None, b"unheard")
        await asyncio.gather(publisher.close(), group.close(), tail.close())
        assert unheard.result() is False
        await until(lambda: asyncio.all_tasks() == tasks)
    finally:
        own_kafka.nodes[0].thaw()
