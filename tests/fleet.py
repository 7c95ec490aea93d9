"""Fixtures for a whole fleet: `fleet` on real Kafka and Redis, and `harness` for the pipeline alone."""

import asyncio
import inspect
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import redis
from redis.asyncio import Redis

from toolbus import Client, Issuer, keyfiles
from toolbus.local.dev import executor_settings, fleet_settings, prepare
from toolbus.testing import Harness
from toolbus_executor.ledger.store import open_store
from toolbus_executor.worker import Worker, declared_secrets
from toolbus_schemas import topics
from toolbus_schemas.audit import unverified_events
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.events import DEAD_LETTER
from toolbus_schemas.keys import KeyFile

ROOT = Path(__file__).parent.parent


async def until(condition, seconds=60):
    """Wait for a plain or async function to give something true, and give that."""
    ends = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < ends, "the condition never held"
        await asyncio.sleep(0.02)


class Executor:
    """A `toolbus` process, as a rule `toolbus run`."""

    def __init__(self, arguments, env, log):
        self._log = log
        with log.open("wb") as out:
            command = [sys.executable, "-m", "toolbus", *arguments]
            self.process = subprocess.Popen(command, env=env, cwd=ROOT, stdout=out, stderr=out)

    @property
    def log(self):
        return self._log.read_text()

    async def ready(self):
        await until(lambda: "Ready" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    async def stop(self):
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, 60)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Fleet:
    """Keys, topics and settings of its own, on the given servers. `async with` ends all that it started."""

    def __init__(self, name, bootstrap, redis_url, folder):
        self.name, self.folder = name, folder
        keyfiles.create(folder / "keys", "tests")
        self.env = fleet_settings(name, bootstrap, redis_url, folder / "keys")
        self.issuer = Issuer(keys=self.env["TOOLBUS_ISSUER_KEYS"], fleet=name)
        self._stack = AsyncExitStack()
        self._spawned = 0

    async def __aenter__(self):
        await prepare(self.settings())
        self.bus = KafkaBus(self.settings())
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def settings(self, **more):
        return executor_settings(
            self.env | {f"TOOLBUS_{name.upper()}": value for name, value in more.items()}
        )

    def session(self, tenant="acme", user="u1", roles=(), service="agent", **more):
        return self.issuer.issue(tenant=tenant, user=user, roles=roles, service=service, **more)

    async def client(self, service="agent", **more):
        client = Client(service, fleet=self.name, kafka=self.env["TOOLBUS_KAFKA"], create_topics=True, **more)
        return await self._stack.enter_async_context(client)

    async def worker(self, toolbox, serving=True, **more):
        """An executor in this process. `await worker.drained()` stops it early."""
        settings = self.settings(**{"drain_seconds": 1} | more)
        stack = await self._stack.enter_async_context(AsyncExitStack())
        store = open_store(settings)
        stack.push_async_callback(store.close)
        keys = KeyFile(settings.executor_keys, "executor")
        worker = Worker(
            toolbox, settings, keys, KafkaBus(settings), store, declared_secrets(toolbox, settings)
        )
        await stack.enter_async_context(worker)
        if serving:
            stack.callback(asyncio.create_task(worker.serve()).cancel)
        worker.drained = stack.aclose
        return worker

    def spawn(self, target, *arguments, **env):
        """An executor in a process of its own; `await executor.ready()`."""
        return self.background("run", target, *arguments, **env)

    def background(self, *arguments, **env):
        self._spawned += 1
        log = self.folder / f"executor-{self._spawned}.log"
        executor = Executor(arguments, os.environ | self.env | env, log)
        self._stack.callback(executor.kill)
        return executor

    async def command(self, *arguments, input=None, **env):
        """Run `toolbus ...` with this fleet's settings."""
        return await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-m", "toolbus", *arguments],
            env=os.environ | self.env | env,
            cwd=ROOT,
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
        )

    async def records(self, topic):
        return [record async for records in self.bus.scan(topic) for record in records]

    async def audit(self, **where):
        """The audit events so far that have these fields."""
        records = await self.records(topics.audit(self.name))
        events = [event for record in records for event in unverified_events(record.value)]
        return [event for event in events if where.items() <= event.items()]

    async def dead(self):
        return [DEAD_LETTER.decode(record.value) for record in await self.records(topics.dead(self.name))]


@pytest.fixture
async def fleet(kafka, redis_server, fleet_name, tmp_path):
    async with Fleet(fleet_name, kafka.bootstrap, redis_server.url, tmp_path) as fleet:
        yield fleet
    assert_keys_expire(redis_server.url, fleet_name)


def assert_keys_expire(url, fleet_name):
    """Every key expires, except those of unsettled unknowns."""
    with redis.Redis.from_url(url) as server:
        for key in server.keys(f"{fleet_name}:*"):
            if server.ttl(key) == -1:
                kind = key.split(b":")[3]
                assert kind in (b"unknown", b"same") or b'"state":"unknown"' in server.get(key), key


@pytest.fixture(params=["real redis", "in memory"])
async def harness(request, redis_server, fleet_name):
    """`h = await harness(tools)`. Each test runs on real Redis, and on what users' tests get."""

    class OnRealRedis(Harness):
        def _redis(self):
            return Redis.from_url(redis_server.url)

    kind = OnRealRedis if request.param == "real redis" else Harness
    async with AsyncExitStack() as stack:
        yield lambda toolbox, **more: stack.enter_async_context(kind(toolbox, fleet=fleet_name, **more))
    assert_keys_expire(redis_server.url, fleet_name)
