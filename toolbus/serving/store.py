"""Whether an executor can start on a Redis, and which setting to change if not."""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

from redis.exceptions import AuthenticationError, NoPermissionError, NoScriptError, ResponseError

from toolbus_executor.ledger import key_prefix
from toolbus_executor.ledger.store import (
    FAILURES,
    TIMEOUT_SECONDS,
    ClusterStore,
    NoMajority,
    SentinelStore,
    Store,
)
from toolbus_schemas.settings import SettingsError

# What the ledger's script needs beyond plain commands. Its write deletes a key that never exists.
_PROBE = """
redis.call('INFO', 'server') redis.call('EXISTS', KEYS[1]) redis.call('DEL', KEYS[1])
return redis.call('TIME')
"""
# How Redis 7.0, and later ones, word an ACL's denial inside a script.
_DENIALS = ("user executing the script", "ACL failure in script")
_SCHEMES = {
    "cluster": "is a Cluster node: use redis+cluster://, or rediss+cluster:// for TLS",
    "sentinel": "is a sentinel: use redis+sentinel://host:port/MASTER, or rediss+sentinel:// for TLS",
}


async def check_store(store: Store, fleet: str) -> None:
    try:
        async with asyncio.timeout(2 * TIMEOUT_SECONDS):
            infos = await store.infos()
    except FAILURES as error:
        raise SettingsError(explain(error, fleet)) from None
    # Under Sentinel and Cluster a replica shows here only during a failover, which the store follows.
    if not isinstance(store, SentinelStore | ClusterStore):
        if remedy := _SCHEMES.get(infos[0].get("redis_mode", "")):
            raise SettingsError(f"The Redis of TOOLBUS_REDIS {remedy}.")
        if infos[0].get("role") == "slave":
            raise SettingsError("The Redis of TOOLBUS_REDIS is a replica: give the primary's address.")
    if problems := {problem for info in infos for problem in _unsafe_settings(info)}:
        raise SettingsError(" ".join(sorted(problems)))
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await probe(store, fleet, 0)
    except FAILURES as error:
        if _denies(error):  # anything else may be a failover, which the ledger waits out
            raise SettingsError(explain(error, fleet)) from None


async def probe(store: Store, fleet: str, shard: int) -> float:
    """Do in a shard what the ledger needs permission for. Gives the time there."""
    key = key_prefix(fleet, shard)
    with suppress(NoScriptError):
        await store.redis.evalsha("0" * 40, 1, key)
    seconds, microseconds = await store.redis.eval(_PROBE, 1, key)
    return int(seconds) + int(microseconds) / 1e6


def explain(error: BaseException, fleet: str) -> str:
    """The cause and its remedy. redis-py wraps the error that tells which."""
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    sentinels = isinstance(error, NoMajority)
    answer = next((link for link in chain if isinstance(link, AuthenticationError | ResponseError)), None)
    if isinstance(answer, AuthenticationError):
        remedy = f"Check TOOLBUS_REDIS_{'SENTINEL_' * sentinels}USERNAME and _PASSWORD."
    elif _denies(answer) and sentinels:
        remedy = "Allow the user of TOOLBUS_REDIS_SENTINEL_USERNAME +sentinel|get-master-addr-by-name."
    elif _denies(answer):
        remedy = (
            f"Allow this user EVAL, EVALSHA, INFO, TIME, @read, @write and the keys {fleet}:*; "
            "on Cluster, CLUSTER SLOTS and COMMAND too."
        )
    elif answer:
        unfit = sentinels or "cluster support disabled" in str(answer)
        remedy = "Check the scheme: a lone server takes neither +sentinel nor +cluster." if unfit else ""
    elif any(isinstance(link, ssl.SSLCertVerificationError) for link in chain):
        remedy = "Check TOOLBUS_REDIS_CA_FILE, and that the certificate names this host."
    elif sentinels and len(chain) == 1:
        remedy = "Check the name at the end of TOOLBUS_REDIS."
    else:
        # A server that refuses a client's certificate may just hang up.
        remedy = (
            "Check the address and the scheme: rediss:// for a TLS port, redis:// for a plain one. "
            "For mutual TLS, check TOOLBUS_REDIS_CERT_FILE and its expiry."
        )
    said = str(error if sentinels else answer or error).rstrip(". ") or "no answer"
    return f"Cannot use the Redis of TOOLBUS_REDIS: {said}. {remedy}".rstrip()


def _denies(error: BaseException | None) -> bool:
    return isinstance(error, NoPermissionError) or any(words in str(error) for words in _DENIALS)


def _unsafe_settings(info: dict[str, Any]) -> list[str]:
    """What would make this server forget a claim."""
    problems = []
    if int(str(info["redis_version"]).split(".")[0]) < 7:
        problems.append(f"Redis is version {info['redis_version']}: toolbus needs 7 or later.")
    if info.get("maxmemory_policy", "noeviction") != "noeviction":
        problems.append(f"Redis evicts keys ({info['maxmemory_policy']}): set maxmemory-policy noeviction.")
    if not info.get("aof_enabled") and not info.get("connected_slaves"):
        problems.append("Redis would forget claims in a crash: set appendonly yes, or add a replica.")
    return problems
