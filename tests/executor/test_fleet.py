"""Several executors, and executors that stop, on real Kafka and Redis."""

import asyncio
from collections import Counter

import pytest

from tests.executor.shop import Shop, forever, resend
from tests.executor.test_authentication import committed_everything
from tests.executor.wire import call_record, publish
from tests.fleet import Fleet, until
from toolbus import Rate
from toolbus.local.servers import Kafka
from toolbus_schemas import topics
from toolbus_schemas.bus.admin import describe_group
from toolbus_schemas.ids import times_of


@pytest.fixture
def spawn(fleet, tmp_path):
    quick = {"TOOLBUS_LEASE_SECONDS": "3", "TOOLBUS_KAFKA_SESSION_SECONDS": "6"}
    return lambda: fleet.spawn("tests.executor.durable:tools", EFFECTS=str(tmp_path), **quick).ready()


@pytest.fixture
def starts(tmp_path):
    (tmp_path / "starts").touch()
    return lambda: [line.split() for line in (tmp_path / "starts").read_text().splitlines()]


async def group_state(fleet):
    return await describe_group(fleet.settings(), topics.calls(fleet.name), topics.executor_group(fleet.name))


async def test_calls_of_one_partition_run_together_and_are_committed_only_when_finished(fleet):
    shop = Shop()
    await fleet.worker(shop.add("slow", "read", shop.held).tools)
    run = (await fleet.client()).run(fleet.session(max_rounds=999, max_calls=999))
    results = asyncio.gather(*(run.call("slow") for _ in range(256)))

    await shop.started(256)
    await asyncio.sleep(1)  # time for a commit
    assert (await group_state(fleet)).lag >= 256
    shop.go.set()
    assert all(result.ok for result in await results)
    await until(lambda: committed_everything(fleet))


async def test_a_full_executor_leaves_calls_in_kafka(fleet):
    shop = Shop()
    worker = await fleet.worker(
        shop.add("slow", "read", shop.held).tools, max_calls=8, tenant_calls=8, tool_calls=8
    )
    run = (await fleet.client()).run(fleet.session(max_rounds=99))
    results = asyncio.gather(*(run.call("slow") for _ in range(40)))

    await until(lambda: worker.status().lag == 40)
    assert worker.status().in_flight == 8
    shop.go.set()
    assert all(result.ok for result in await results)


async def test_executors_that_race_for_a_call_run_it_once_and_keep_one_rate(fleet):
    shop = Shop()
    shop.add("pay", "write", shop.held).add("look", "read", rate=Rate(10, per=600, by="tenant"))
    workers = [await fleet.worker(shop.tools) for _ in range(2)]
    client = await fleet.client()
    run = client.run(fleet.session())
    pending = await run.call("pay", wait=0)
    await shop.started()

    await resend(fleet, pending.call_id, times=4)
    await until(lambda: all(worker.status().in_flight for worker in workers))
    shop.go.set()
    looks = await asyncio.gather(*(client.run(fleet.session()).call("look") for _ in range(40)))

    await until(lambda: committed_everything(fleet))
    assert [event["effect"] for event in await fleet.audit(call_id=pending.call_id)] == ["applied"] * 5
    assert Counter(tool for tool, _ in shop.ran) == {"pay": 1, "look": 10}
    assert Counter(result.code for result in looks) == {"OK": 10, "RATE_LIMITED": 30}


async def test_a_cancel_reaches_a_call_on_another_executor(fleet):
    shop = Shop().add("slow", "read", forever)
    first = await fleet.worker(shop.tools, lease_seconds=2, drain_seconds=60)
    run = (await fleet.client()).run(fleet.session())
    pending = await run.call("slow", wait=0)
    await shop.started()
    await fleet.worker(shop.tools)
    draining = asyncio.create_task(first.drained())
    await until(lambda: first.pipeline.waits.leaving)

    await run.cancel(pending.call_id)

    assert (await run.result(pending.call_id)).code == "CANCELLED"
    await draining


async def test_a_result_that_cannot_be_delivered_is_audited_and_finished(fleet):
    await fleet.worker(Shop().add("look", "read").tools)
    await fleet.client()
    no_topic, first = call_record(fleet.session(service="nobody"), "look")
    no_partition, second = call_record(fleet.session(), "look", partition=999)
    negative, third = call_record(fleet.session(), "look", partition=-1)

    await publish(fleet, first, second, third)

    await until(lambda: committed_everything(fleet))
    for call_id in (no_topic, no_partition, negative):
        assert [event["decision"] for event in await fleet.audit(call_id=call_id)] == ["allow", "undelivered"]


async def test_sigterm_hands_over_the_partitions_and_lets_a_long_write_end(fleet, spawn, starts, tmp_path):
    old = await spawn()
    run = (await fleet.client()).run(fleet.session())
    pending = await run.call("pay", {"n": 1}, wait=0)
    await until(starts)
    await spawn()

    stopping = asyncio.create_task(old.stop())
    await until(lambda: "Waiting for 1 running" in old.log)
    assert (await run.call("look")).ok
    (tmp_path / "go").touch()

    replica = (await fleet.client()).run(run.session, id=run.id)
    assert (await replica.result(pending.call_id)).effect == "applied"
    assert await stopping == 0
    assert [n for n, _ in starts()] == ["1", "0"]
    await until(lambda: committed_everything(fleet))


async def test_after_a_sigkill_each_call_in_flight_gets_a_true_answer(fleet, spawn, starts, tmp_path):
    old = await spawn()
    run = (await fleet.client()).run(fleet.session())
    tools = ("look", "pay", "put", "book")
    results = asyncio.gather(*(run.call(tool, {"n": n}) for n, tool in enumerate(tools, 1)))
    await until(lambda: len(starts()) == 4)
    finished = await run.call("look")  # behind the four, in the same partition

    async def only_four_are_left():
        return (await group_state(fleet)).lag == 4

    await until(only_four_are_left)
    old.kill()
    (tmp_path / "go").touch()
    await spawn()

    look, pay, put, book = await results
    assert (look.value, put.value, book.value) == (1, 3, "found")
    assert (pay.code, pay.reason, put.effect, book.effect) == (
        "OUTCOME_UNKNOWN",
        "executor_lost",
        "applied",
        "applied",
    )
    assert Counter(n for n, _ in starts()) == {"0": 1, "1": 2, "2": 1, "3": 2, "4": 1}
    assert len({key for n, key in starts() if n == "3"}) == 1
    await until(lambda: committed_everything(fleet))
    assert len(await fleet.audit(call_id=finished.call_id)) == 1


async def test_no_write_starts_while_kafka_is_down(redis_server, fleet_name, tmp_path):
    shop = Shop()
    shop.add("pay", "write", shop.held, resource="x", timeout=300)
    with Kafka(tmp_path / "kafka") as kafka:
        async with Fleet(fleet_name, kafka.bootstrap, redis_server.url, tmp_path) as fleet:
            worker = await fleet.worker(shop.tools)
            run = (await fleet.client()).run(fleet.session())
            results = asyncio.gather(run.call("pay", {"n": 1}), run.call("pay", {"n": 2}))
            await until(lambda: shop.ran and worker.status().in_flight == 2)
            kafka.kill()

            async def noticed():
                return not await worker.pipeline.publisher.reachable()

            await until(noticed)
            await asyncio.sleep(0.2)  # for a claim that was on its way
            shop.go.set()
            await asyncio.sleep(1)
            assert len(shop.ran) == 1
            await asyncio.to_thread(kafka.start)

            assert [result.effect for result in await results] == ["applied"] * 2
            await until(lambda: committed_everything(fleet))
            assert len(shop.ran) == 2
        kafka.kill()


async def test_a_results_partition_that_is_down_holds_back_no_other_and_is_given_up(fleet, monkeypatch):
    shop = Shop()
    worker = await fleet.worker(shop.add("look", "read", shop.held).tools)
    runs = [(await fleet.client(name)).run(fleet.session(service=name)) for name in ("sick", "well")]
    sick, well = [await run.call("look", timeout=600, wait=0) for run in runs]
    await shop.started(2)
    publisher, unacknowledged, expiries = worker.pipeline.publisher, asyncio.Future(), []
    send = publisher.send

    def leaderless(topic, *record):
        if not topic.endswith(".sick"):
            return send(topic, *record)
        expiries.append(record[-1])
        return unacknowledged

    monkeypatch.setattr(publisher, "send", leaderless)
    shop.go.set()  # both are answered in one flush

    await until(lambda: expiries and worker.status().lag == 1)
    assert expiries == [times_of(sick.call_id)[1] / 1000 + 60]
    unacknowledged.set_result(False)
    await until(lambda: committed_everything(fleet))
    assert [event["call_id"] for event in await fleet.audit(decision="undelivered")] == [sick.call_id]
    assert (await runs[1].result(well.call_id)).ok
