"""Calls from end to end on Redis standalone, Sentinel and Cluster, while Redis fails."""

import asyncio
import time
from asyncio import to_thread
from contextlib import AsyncExitStack, closing, suppress

import pytest
from redis import Redis
from redis.asyncio.connection import AbstractConnection
from redis.crc import key_slot
from redis.exceptions import ConnectionError

from tests.fleet import until
from tests.ledger.shop import open_shop
from tests.servers import Cluster, Sentinel, Standalone
from toolbus.serving.store import check_store
from toolbus_executor.ledger import Ledger
from toolbus_executor.ledger.store import open_store
from toolbus_schemas.settings import ExecutorSettings, SettingsError

# A process that is killed loses nothing that it wrote, so these tests need not wait for the disk.
CONFIG = {"appendfsync": "no"}
KINDS = {
    "standalone": lambda folder: Standalone(folder, CONFIG),
    "sentinel": lambda folder: Sentinel(folder, config=CONFIG),
    "cluster": lambda folder: Cluster(folder, replicas=1, config=CONFIG),
}


def on(*kinds):
    return pytest.mark.parametrize("redis", kinds or list(KINDS), indirect=True)


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    started = {}

    def deployment(kind):
        if kind == "sentinel" and kind in started and started[kind].primary() is not started[kind].nodes[0]:
            started.pop(kind).stop()  # Sentinel takes longer to take an old primary back than to start anew.
        if kind not in started:
            started[kind] = KINDS[kind](tmp_path_factory.mktemp(kind))
        started[kind].start()
        return started[kind]

    yield deployment
    for each in started.values():
        each.stop()


@pytest.fixture
def redis(request, deployments):
    return deployments(request.param)


@pytest.fixture
async def shop(kafka, redis, tmp_path):
    async with open_shop(kafka, redis.url, tmp_path) as shop:
        yield shop


async def told_twice(shop, result):
    await shop.deliver_again(result)

    async def twice():
        effects = await shop.effects_told(result)
        return effects if len(effects) > 1 else None

    return await until(twice)


@on()
async def test_writes_of_many_tenants_run_once(shop):
    tenants = [f"tenant-{number}" for number in range(20)]
    results = await asyncio.gather(*(shop.ship(name, name, idempotency_key="k") for name in tenants * 2))
    assert [result.value for result in results] == tenants * 2
    assert sorted(shop.shipped) == sorted(tenants)


@on()
async def test_a_dropped_reply_neither_loses_nor_repeats_a_write(shop, monkeypatch):
    # Sentinel and Cluster would lead a client round a proxy, so the reply is lost as it arrives.
    read, to_drop = AbstractConnection.read_response, ["b'run', b'{", "b'stored'"]

    async def lossy(connection, *arguments, **options):
        reply = await read(connection, *arguments, **options)
        if to_drop and to_drop[0] in repr(reply):
            del to_drop[0]
            await connection.disconnect()
            raise ConnectionError("dropped")
        return reply

    monkeypatch.setattr(AbstractConnection, "read_response", lossy)
    result = await shop.ship("a")
    assert (result.code, result.effect, shop.shipped, to_drop) == ("OK", "applied", ["a"], [])


@on("standalone", "sentinel")
async def test_a_connection_that_redis_closes_is_no_outage(shop, redis, caplog):
    await shop.ship("before")
    await to_thread(redis.primary().command, "CLIENT", "KILL", "TYPE", "normal")

    assert (await shop.ship("after")).ok
    assert "Redis is unavailable" not in caplog.text


@on("standalone")
async def test_a_name_that_moves_to_a_new_primary_is_followed(kafka, redis, tmp_path):
    """A managed Redis fails over so, and may leave the connections to its old primary open."""
    successor = Standalone(tmp_path / "successor", CONFIG)
    target = redis.primary()

    async def pipe(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", target.port)
        await asyncio.gather(pipe(reader, upstream[1]), pipe(upstream[0], writer))

    async with AsyncExitStack() as stack:
        await to_thread(successor.start)
        stack.callback(successor.stop)
        name = stack.enter_context(closing(await asyncio.start_server(forward, "127.0.0.1", 0)))
        url = f"redis://127.0.0.1:{name.sockets[0].getsockname()[1]}"
        shop = await stack.enter_async_context(open_shop(kafka, url, tmp_path))
        assert (await shop.ship("before")).ok

        old, target = stack.enter_context(Redis.from_url(redis.url)), successor.primary()
        old.replicaof("127.0.0.1", target.port)
        stack.callback(old.replicaof, "NO", "ONE")
        await until(stack.enter_context(Redis.from_url(successor.url)).dbsize)

        assert (await shop.ship("after")).ok


@on()
async def test_while_redis_is_full_nothing_runs_and_calls_wait(shop, redis):
    await shop.ship("before")
    await to_thread(redis.fill)
    try:
        patient = asyncio.create_task(shop.ship("patient"))
        hurried = await shop.ship("hurried", timeout=0.5)
        assert not hurried.ok and shop.shipped == ["before"]
    finally:
        await to_thread(redis.unfill)
    assert (await patient).ok and shop.shipped == ["before", "patient"]


@on()
async def test_after_redis_is_emptied_an_old_write_is_unknown_and_a_running_one_ends(shop, redis):
    old = await shop.ship("old")
    shop.open.clear()
    running = asyncio.create_task(shop.ship("running"))
    await until(lambda: "running" in shop.shipped)
    await to_thread(redis.empty)
    assert await told_twice(shop, old) == ["applied", "unknown"]
    shop.open.set()
    assert (await running).effect == "applied"
    assert (await shop.ship("new")).ok and shop.shipped == ["old", "running", "new"]


@on("standalone")
async def test_a_killed_redis_remembers_its_writes(shop, redis):
    await shop.ship("a", idempotency_key="k")
    await to_thread(redis.kill)
    await to_thread(redis.start)
    await assert_recovers(shop)
    again = await shop.ship("a", idempotency_key="k")
    assert (again.value, again.replayed, shop.shipped.count("a")) == ("a", True, 1)


async def assert_recovers(shop):
    """A write sent before the executor has met the new server is unknown, so this may take a few."""
    names = (f"after-{number}" for number in range(1000))

    async def ships():
        return (await shop.ship(next(names))).ok

    await until(ships)
    assert len(shop.shipped) == len(set(shop.shipped))


@on("sentinel", "cluster")
async def test_a_planned_failover_keeps_a_running_write(shop, redis):
    shop.open.clear()
    running = asyncio.create_task(shop.ship("a"))
    await until(lambda: shop.shipped)
    await to_thread(redis.failover, shop.key)
    shop.open.set()
    assert (await running).effect == "applied"
    await assert_recovers(shop)


@on("sentinel", "cluster")
async def test_a_write_that_the_new_primary_never_saw_does_not_run_again(shop, redis):
    with redis.lagging(shop.key):
        lost = await shop.ship("lost")
    await to_thread(redis.primary, shop.key)
    assert await told_twice(shop, lost) == ["applied", "unknown"]
    await assert_recovers(shop)


async def ask_for_approval(shop, tool="ship_held"):
    run = shop.client.run(shop.fleet.session())
    held = await run.call(tool, {"name": "a"})
    approvals = shop.client.approvals(shop.fleet.session(user="boss", kind="approver"))
    return run, held, approvals


@on("sentinel")
async def test_an_approval_is_not_used_again_when_a_failover_loses_its_resume(shop, redis):
    run, held, approvals = await ask_for_approval(shop)
    assert (await approvals.decide(held.approval_id, approve=True)).ok
    await to_thread(redis.wait_replicated)
    with redis.lagging():
        assert (await run.resume(held.call_id)).ok
    await assert_recovers(shop)
    await run.resume(held.call_id)
    assert shop.shipped.count("a") == 1


@on("sentinel")
async def test_a_request_rolled_back_to_pending_is_answered_by_its_running_write(shop, redis):
    run, held, approvals = await ask_for_approval(shop)
    await to_thread(redis.wait_replicated)
    shop.open.clear()
    with redis.lagging():
        assert (await approvals.decide(held.approval_id, approve=True)).ok
        resumed = asyncio.create_task(run.resume(held.call_id))
        await until(lambda: shop.shipped)
    shop.open.set()
    assert (await resumed).effect == "applied"
    await assert_recovers(shop)
    assert (await run.resume(held.call_id)).effect != "none"


@on("sentinel")
async def test_a_request_rolled_back_to_pending_does_not_deny_its_finished_write(shop, redis):
    run, held, approvals = await ask_for_approval(shop)
    assert not (await approvals.get(held.approval_id)).may_have_run
    await to_thread(redis.wait_replicated)
    with redis.lagging():
        assert (await approvals.decide(held.approval_id, approve=True)).ok
        assert (await run.resume(held.call_id)).ok
    await assert_recovers(shop)

    assert (await approvals.get(held.approval_id)).may_have_run
    assert [request.may_have_run for request in await approvals.list()] == [True]
    resumed, withdrawn = await run.resume(held.call_id), await run.cancel(held.call_id)

    assert [(r.code, r.effect) for r in (resumed, withdrawn)] == [
        ("APPROVAL_REQUIRED", "unknown"),
        ("CANCELLED", "unknown"),
    ]
    assert (await run.call("ship_held", {"name": "b"})).effect == "none"


@on("sentinel")
async def test_a_rolled_back_request_stays_in_doubt_when_its_resume_is_refused_or_asks_again(shop, redis):
    run, held, approvals = await ask_for_approval(shop, "ship_counted")
    operator = shop.client.operator(shop.fleet.session(tenant="*", kind="operator"))
    await to_thread(redis.wait_replicated)
    with redis.lagging():
        assert (await approvals.decide(held.approval_id, approve=True)).ok
        assert (await run.resume(held.call_id)).ok
    await assert_recovers(shop)
    assert (await approvals.decide(held.approval_id, approve=True)).ok

    await operator.disable("tool", "ship_counted")
    refused = await run.resume(held.call_id)
    await operator.enable("tool", "ship_counted")
    asked = await run.resume(held.call_id)

    assert [(r.code, r.effect) for r in (refused, asked)] == [
        ("TOOL_DISABLED", "unknown"),
        ("APPROVAL_REQUIRED", "unknown"),
    ]
    assert [request.may_have_run for request in await approvals.list()] == [True]
    assert (await approvals.decide(asked.approval_id, approve=True)).ok
    assert (await run.resume(held.call_id)).effect == (await run.result(held.call_id)).effect == "applied"


@on("cluster")
async def test_a_repeat_does_not_wait_out_its_deadline_when_a_failover_loses_an_outcome(shop, redis):
    shop.open.clear()
    first = asyncio.create_task(shop.ship("a", idempotency_key="k"))
    await until(lambda: shop.shipped)
    await to_thread(redis.wait_replicated, shop.key)
    with redis.lagging(shop.key):
        shop.open.set()
        assert (await first).ok
    await assert_recovers(shop)
    again = await shop.ship("a", idempotency_key="k", timeout=30)
    assert again.reason != "still_running" and again.effect != "none" and shop.shipped.count("a") == 1


@on("sentinel", "cluster")
async def test_a_frozen_primary_is_left_for_its_successor(shop, redis):
    await shop.ship("before")
    frozen = await to_thread(redis.primary, shop.key)
    frozen.freeze()
    try:
        await assert_recovers(shop)
    finally:
        frozen.thaw()


@on("sentinel")
async def test_writes_need_a_majority_of_the_sentinels(shop, redis):
    await to_thread(redis.sentinels[0].kill)
    assert (await shop.ship("two")).ok
    await to_thread(redis.sentinels[1].kill)
    assert not (await shop.ship("one", timeout=0.5)).ok
    await to_thread(redis.start)
    assert (await shop.ship("three")).ok and shop.shipped == ["two", "three"]


@on("cluster")
async def test_the_ledger_waits_while_its_keys_move_to_another_node(shop, redis):
    await shop.ship("a", idempotency_key="k")
    slot, source = key_slot(shop.key.encode()), await to_thread(redis.primary, shop.key)
    others = [node for node in redis.nodes if node.is_primary() and node is not source]

    def begin(source, target):
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.command("CLUSTER", "MYID"))
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.command("CLUSTER", "MYID"))

    def complete(source, target):
        keys = source.command("CLUSTER", "GETKEYSINSLOT", slot, 10_000)
        source.command("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "REPLACE", "KEYS", *keys)
        for node in (target, source, others[1]):
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target.command("CLUSTER", "MYID"))

    await to_thread(begin, source, others[0])
    again = asyncio.create_task(shop.ship("a", idempotency_key="k"))
    await shop.ship("a", idempotency_key="k", timeout=2)
    assert others[0].command("CLUSTER", "COUNTKEYSINSLOT", slot) == 0
    await to_thread(complete, source, others[0])
    assert (await again).effect != "none" and shop.shipped == ["a"]
    assert (await shop.ship("a", idempotency_key="k")).replayed
    await to_thread(begin, others[0], source)
    await to_thread(complete, others[0], source)


@on("cluster")
async def test_a_ledger_closes_while_its_shards_connect(redis, fleet_name):
    settings = ExecutorSettings.load(kafka="127.0.0.1:1", executor_keys="unused", redis=redis.url)
    for turns in range(2, 12):
        store = open_store(settings)
        await check_store(store, fleet_name)
        ledger = Ledger(store, fleet_name, 8, time.time, lambda _: None)
        for shard in ledger.shards:
            ledger.ask(shard, "tick")
        for _ in range(turns):
            await asyncio.sleep(0)
        closing = [asyncio.create_task(shard.close()) for shard in ledger.shards]
        _, stuck = await asyncio.wait(closing, timeout=20)
        await store.close()
        assert not stuck


@on()
async def test_one_primary_that_evicts_is_refused(shop, redis):
    primary = await to_thread(redis.primary, shop.key)
    async with AsyncExitStack() as stack:
        store = open_store(shop.fleet.settings())
        stack.push_async_callback(store.close)
        await check_store(store, shop.fleet.name)
        primary.command("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
        try:
            with pytest.raises(SettingsError, match="maxmemory-policy noeviction"):
                await check_store(store, shop.fleet.name)
        finally:
            primary.command("CONFIG", "SET", "maxmemory-policy", "noeviction")
