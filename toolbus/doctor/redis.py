"""Whether Redis keeps what it is told, lets the ledger's script run, and has the right time."""

import asyncio
import time

from toolbus_executor.ledger import key_prefix
from toolbus_executor.ledger.store import FAILURES, TIMEOUT_SECONDS, Store, check_store, open_store
from toolbus_schemas.settings import ExecutorSettings, SettingsError

from .checks import Check, clock_check, skew

# What the ledger's script needs beyond plain commands. Its write deletes a key that never exists.
_PROBE = """
redis.call('INFO', 'server') redis.call('EXISTS', KEYS[1]) redis.call('DEL', KEYS[1])
return redis.call('TIME')
"""
_NEARLY_FULL = 0.8


async def check_redis(settings: ExecutorSettings | None) -> list[Check]:
    if settings is None:
        return [Check("skipped", "redis", "TOOLBUS_REDIS is not set. Only executors use Redis.")]
    try:
        store = open_store(settings)
    except SettingsError as error:
        return [Check("failed", "redis", str(error))]
    try:
        await check_store(store)
        async with asyncio.timeout(4 * TIMEOUT_SECONDS):
            skews = [await _skew(store, key_prefix(settings.fleet, n)) for n in range(store.shards)]
            memory = await _memory(store)
    except SettingsError as error:
        return [Check("failed", "redis", str(error))]
    except FAILURES as error:
        remedy = f"Allow this user EVAL, EVALSHA, INFO, TIME, @read, @write and the keys {settings.fleet}:*."
        return [Check("failed", "redis", f"A script cannot run: {str(error) or 'no answer'}. {remedy}")]
    finally:
        await store.close()
    return [
        Check("ok", "redis", "It runs scripts, evicts nothing, and has AOF or a replica."),
        memory,
        clock_check("redis clock", "Redis's", max(skews, key=abs)),
    ]


async def _skew(store: Store, key: str) -> float:
    asked = time.time()
    seconds, microseconds = await store.redis.eval(_PROBE, 1, key)
    return skew(int(seconds) + int(microseconds) / 1e6, asked, time.time())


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
