import asyncio
import sys
import tracemalloc
from collections import Counter

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.protocol.commit import OffsetFetchRequest, OffsetFetchResponse_v3

from tests.bus.helpers import Fleet, deliver, numbered, read, values
from tests.fleet import until
from toolbus_schemas.bus import BusError
from toolbus_schemas.bus import group as group_module
from toolbus_schemas.bus.cluster import Cluster


async def committed(fleet, offsets, lag):
    async def reached():
        state = await fleet.state()
        return (list(state.committed.values()), state.lag) == (offsets, lag)

    await until(reached)


async def test_the_finished_prefix_is_committed_in_the_background(fleet):
    await deliver(await fleet.publisher(), fleet.calls, 0, numbered(range(10)))
    group = await fleet.group()
    records = await read(group, 10)
    assert (values(records), group.lag()) == (numbered(range(10)), 10)

    for record in records[:3] + records[4:]:
        group.finish(record)
    assert group.lag() == 1
    await committed(fleet, [3, 0], lag=1)
    group.finish(records[3])
    await committed(fleet, [10, 0], lag=0)


async def test_a_restart_behind_one_unfinished_record_delivers_only_that_one(fleet):
    publisher = await fleet.publisher()
    await deliver(publisher, fleet.calls, 0, [value.ljust(500) for value in numbered(range(5000))])
    first = await fleet.group()
    for record in await read(first, 5000):
        if record.offset != 7:
            first.finish(record)
    await first.close()
    first.finish(record)

    # This owner leaves it unfinished too, and must pass on what it only inherited.
    for news, offset in [(b"second", 5000), (b"third", 5001)]:
        await deliver(publisher, fleet.calls, 0, [news])
        group = await fleet.group()
        slow, new = await read(group, 2)
        assert (slow.offset, new.offset) == (7, offset)
        group.finish(new)
        await group.close()
    await committed(fleet, [7, 0], lag=1)


@pytest.mark.parametrize("code", [14, 16])
async def test_a_coordinator_that_is_loading_or_has_moved_does_not_reset_the_position(
    fleet, monkeypatch, code
):
    await deliver(await fleet.publisher(), fleet.calls, 0, numbered(range(10)))
    first = await fleet.group()
    for record in await read(first, 5):
        first.finish(record)
    await first.close()
    send, replies = Cluster.send, [OffsetFetchResponse_v3(0, [], code)]

    async def send_once_to_a_moved_coordinator(self, address, request, *lane):
        if replies and isinstance(request, OffsetFetchRequest):
            return replies.pop()
        return await send(self, address, request, *lane)

    monkeypatch.setattr(Cluster, "send", send_once_to_a_moved_coordinator)
    assert values(await read(await fleet.group(), 5)) == numbered(range(5, 10))
    assert not replies


async def test_a_rebalance_redelivers_only_the_unfinished_records_that_moved(fleet):
    publisher = await fleet.publisher()
    for partition in (0, 1):
        await deliver(publisher, fleet.calls, partition, [b"running", b"done"])
    first = await fleet.group()
    records = await read(first, 4)
    for record in records:
        if record.value == b"done":
            first.finish(record)

    second = await fleet.group()
    await until(lambda: len(first.partitions) == 1)
    [kept], [moved] = first.partitions, second.partitions
    for partition in (0, 1):
        await deliver(publisher, fleet.calls, partition, [b"new"])
    assert values(await read(second, 2)) == [b"running", b"new"]
    assert values(await read(first, 1)) == [b"new"]

    # The old owner's finish counts only where it still is the owner.
    for record in records:
        first.finish(record)
    await first.close()
    assert (await fleet.state()).committed == {kept: 2, moved: 0}
    await until(lambda: second.partitions == [0, 1])


async def test_a_killed_members_partitions_are_taken_over_and_a_paused_member_stays(fleet):
    await deliver(await fleet.publisher(), fleet.calls, 0, [b"orphan"])
    script = f"""
import asyncio
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.settings import KafkaSettings

async def main():
    bus = KafkaBus(KafkaSettings(kafka={fleet.settings.kafka!r}, kafka_session_seconds=6))
    group = await bus.group({fleet.calls!r}, {fleet.group_name!r})
    print(flush=True)
    await asyncio.sleep(120)

asyncio.run(main())
"""
    member = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE
    )
    async with Fleet(fleet.settings.fleet, kafka=fleet.settings.kafka, kafka_session_seconds=6) as survivor:
        try:
            assert await member.stdout.readline()
            group = await survivor.group()
            assert group.partitions == [1]
        finally:
            member.kill()
            await member.wait()
        # That takes longer than the survivor's own session, through which it asks for no records.
        while group.partitions != [0, 1]:
            assert not await group.fetch(0)
        assert values(await read(group, 1)) == [b"orphan"]


async def test_new_partitions_are_assigned(fleet):
    group = await fleet.group()
    await fleet.apply(partitions=3)
    await deliver(await fleet.publisher(), fleet.calls, 2, [b"new"])
    assert values(await read(group, 1)) == [b"new"]


async def test_a_backlog_is_read_in_turns_and_within_bounded_memory(fleet):
    await fleet.apply(partitions=24)
    publisher = await fleet.publisher()
    for partition in range(23):
        await deliver(publisher, fleet.calls, partition, [bytes(2000)] * 1000)
    await deliver(publisher, fleet.calls, 23, [bytes(800_000)])

    tracemalloc.start()
    try:
        group = await fleet.group()
        await until(lambda: group.lag() == 23_001)
        await deliver(publisher, fleet.calls, 0, [b"while paused"])
        await until(lambda: group.lag() == 23_002)
        served = Counter()
        while served.total() < 11_000:
            records = await group.fetch(64)
            assert len(records) <= 64
            served.update(record.partition for record in records)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(served) == 24
    assert peak < 16 * 2**20  # of 47 MB


async def test_deleted_records_are_passed_over_with_a_warning(fleet, caplog):
    publisher = await fleet.publisher()
    await deliver(publisher, fleet.calls, 0, numbered(range(10)))
    first = await fleet.group()
    first.finish(*await read(first, 1))
    await first.close()
    async with fleet.admin() as admin:
        await admin.delete_records({TopicPartition(fleet.calls, 0): RecordsToDelete(8)})

    group = await fleet.group()
    assert values(await read(group, 2)) == [b"8", b"9"]
    assert group.lag() == 2
    assert "no longer has offset 1" in caplog.text


async def test_a_hole_comes_after_what_was_fetched_and_holds_back_the_commit(fleet):
    await deliver(await fleet.publisher(), fleet.calls, 0, [bytes(100_000)] * 60)
    group = await fleet.group(holes=True)
    records = await read(group, 1)
    async with fleet.admin() as admin:
        await admin.delete_records({TopicPartition(fleet.calls, 0): RecordsToDelete(58)})
    while records[-1].offset < 59:
        records += await read(group, 1)

    *before, hole, _, _ = records
    assert [record.offset for record in records] == [*range(len(before) + 1), 58, 59]
    assert (hole.value, hole.last) == (None, 57)
    for record in records:
        if record is not hole:
            group.finish(record)
    await committed(fleet, [hole.offset, 0], lag=0)  # only what the log still has counts
    group.finish(hole)
    await committed(fleet, [60, 0], lag=0)


async def test_a_member_whose_polls_hang_is_stuck(fleet, monkeypatch):
    group = await fleet.group()
    assert not group.stuck()
    monkeypatch.setattr(group_module, "STUCK_SECONDS", 1 - fleet.settings.kafka_session_seconds)
    monkeypatch.setattr(Cluster, "send", lambda *_: asyncio.Event().wait())
    await until(group.stuck)
    monkeypatch.undo()


async def test_opening_names_what_is_wrong(fleet):
    with pytest.raises(BusError, match="toolbus topics apply"):
        await fleet.bus.group(f"{fleet.settings.fleet}.absent", fleet.group_name)
    async with Fleet(fleet.settings.fleet, kafka=fleet.settings.kafka, kafka_session_seconds=1) as hasty:
        with pytest.raises(BusError, match="TOOLBUS_KAFKA_SESSION_SECONDS"):
            await hasty.group()
