"""Whether Redis keeps what it is told, lets the ledger's script run, and has the right time."""

import asyncio
import time

from toolbus.serving.store import check_store, explain, probe
from toolbus_executor.ledger.store import FAILURES, TIMEOUT_SECONDS, Store, open_store
from toolbus_schemas.settings import ExecutorSettings, SettingsError

from .checks import Check, clock_check, skew

_NEARLY_FULL = 0.8


async def check_redis(settings: ExecutorSettings | None) -> list[Check]:
    if settings is None:
        return [Check("skipped", "redis", "TOOLBUS_REDIS is not set. Only executors use Redis.")]
    try:
        store = open_store(settings)
    except SettingsError as error:
        return [Check("failed", "redis", str(error))]
    try:
        await check_store(store, settings.fleet)
        async with asyncio.timeout(4 * TIMEOUT_SECONDS):
            skews = [await _skew(store, settings.fleet, n) for n in range(store.shards)]
            memory = await _memory(store)
    except SettingsError as error:
        return [Check("failed", "redis", str(error))]
    except FAILURES as error:
        return [Check("failed", "redis", explain(error, settings.fleet))]
    finally:
        await store.close()
    return [
        Check("ok", "redis", "It runs scripts, evicts nothing, and has AOF or a replica."),
        memory,
        clock_check("redis clock", "Redis's", max(skews, key=abs)),
    ]


async def _skew(store: Store, fleet: str, shard: int) -> float:
    asked = time.time()
    return skew(await probe(store, fleet, shard), asked, time.time())


async def _memory(store: Store) -> Check:
    shares = [
        info["used_memory"] / info["maxmemory"] for info in await store.infos() if info.get("maxmemory")
    ]
    if not shares:
        return Check("ok", "redis memory", "It states no maxmemory.")
    used = f"{max(shares):.0%} of maxmemory is used."
    if max(shares) < _NEARLY_FULL:
        return Check("ok", "redis memory", used)
    remedy = "Nothing runs while Redis is full: give it more memory."
    return Check("failed" if max(shares) >= 1 else "warning", "redis memory", f"{used} {remedy}")
