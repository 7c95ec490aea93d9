"""Tools for `toolbus run` processes, and a way to look at such a process from outside."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from toolbus import Approval, Toolbox

TARGET = f"{__name__}:tools"
WATCHED = {"TOOLBUS_HTTP_PORT": "0", "TOOLBUS_KAFKA_SESSION_SECONDS": "6"}


async def lifespan():
    if password := os.environ.get("TOOLBUS_SECRET_DATABASE"):
        threading.Thread(target=threading.Event().wait).start()
        raise ConnectionError(f"the database refuses\n{password}")
    if path := os.environ.get("SLOW_START"):
        await hold(None, Gate(path=path))
    yield


tools = Toolbox(lifespan=lifespan)
with_secret = Toolbox(lifespan=lifespan)
forking = Toolbox()


class Gate(BaseModel):
    """A handler makes the file `path`, and goes on once the test has removed it."""

    path: str = ""

    def enter(self):
        Path(self.path).touch()

    @property
    def closed(self):
        return Path(self.path).exists()


@with_secret.tool(effect="read", roles=[], secrets=["database"])
@tools.tool(effect="read", roles=[])
async def pid(ctx, args: Gate):
    logging.getLogger("shop").warning("Asked for\nthe pid.")
    return os.getpid()


@tools.tool(effect="write", roles=[], timeout=120)
async def hold(ctx, args: Gate):
    args.enter()
    while args.closed:
        await asyncio.sleep(0.02)


@tools.tool(effect="read", roles=[], timeout=120)
async def block(ctx, args: Gate):
    args.enter()
    while args.closed:
        time.sleep(0.02)


@tools.tool(effect="read", roles=[], timeout=120)
def hang(ctx, args: Gate):
    args.enter()
    threading.Event().wait()


@tools.tool(effect="read", roles=[], timeout=120)
async def freeze(ctx, args: Gate):
    args.enter()
    ctypes.PyDLL(None).sleep(120)  # holds the GIL, so that no thread runs


@tools.tool(effect="read", roles=[])
async def leave(ctx, args: Gate):
    async def parse(error):
        raise error

    with suppress(KeyboardInterrupt):
        await asyncio.gather(parse(KeyboardInterrupt()))
    await asyncio.gather(parse(SystemExit(2)))


class Start(BaseModel):
    method: str


@tools.tool(effect="read", roles=[], timeout=120)
def fork(ctx, args: Start):
    ended, left = (
        multiprocessing.get_context(args.method).Process(target=time.sleep, args=[120]) for _ in "ab"
    )
    left.start()
    ended.start()
    ended.terminate()
    ended.join(60)
    return [ended.exitcode, left.pid]


def leak_in_a_group(secret):
    raise ExceptionGroup("backends", [ValueError(secret)])


@forking.tool(effect="read", roles=[], secrets=["key"], timeout=120)
def fork_and_fail_in_a_group(ctx, args: Start):
    failing = multiprocessing.get_context(args.method).Process(
        target=leak_in_a_group, args=[ctx.secret("key")]
    )
    failing.start()
    failing.join(60)
    return failing.exitcode


def leak(secret):
    signal.raise_signal(signal.SIGINT)
    logging.getLogger("shop").warning("Refused: %s", secret)
    int(secret)


@forking.tool(effect="read", roles=[], secrets=["key"], timeout=120)
def fork_and_fail(ctx, args: Start):
    failing = multiprocessing.get_context(args.method).Process(target=leak, args=[ctx.secret("key")])
    failing.start()
    failing.join(60)
    return failing.exitcode


@tools.tool(effect="write", roles=[])
async def fail(ctx, args: Gate):
    raise ConnectionError


@tools.tool(effect="write", roles=[], approval=Approval(roles=[]))
async def ask(ctx, args: Gate):
    pass


class Port:
    def __init__(self, executor):
        self._url = "http://127.0.0.1:" + re.search(r"on port (\d+)", executor.log)[1]

    async def get(self, path):
        async with httpx.AsyncClient(timeout=30, trust_env=False) as client:
            return await client.get(self._url + path)

    async def says(self, path, text):
        response = await self.get(path)
        return response.status_code == (200 if text == "ok" else 503) and text in response.text

    async def samples(self):
        families = text_string_to_metric_families((await self.get("/metrics")).text)
        return [sample for family in families for sample in family.samples]

    async def total(self, name, **labels):
        samples = await self.samples()
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    async def shows(self, value, name, **labels):
        return await self.total(name, **labels) == value
