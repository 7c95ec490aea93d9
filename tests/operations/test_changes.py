"""Changing a fleet while it serves: new tools, and new keys."""

import asyncio
import json
from collections import Counter

import pytest
from pydantic import BaseModel

from tests.cli.shell import shell  # noqa: F401
from tests.fleet import until
from toolbus import BusError, Client, Toolbox
from toolbus_schemas import topics
from toolbus_schemas.audit import AUDIT_BATCH, AUDIT_HEAD
from toolbus_schemas.envelope import decode_base64
from toolbus_schemas.keys import KeyFile


class Nothing(BaseModel):
    pass


def toolbox(*names):
    async def handler(ctx, args: Nothing):
        return "done"

    tools = Toolbox()
    for name in names:
        tools.tool(name=name, description=name, effect="write", roles=[], repeatable=True)(handler)
    return tools


class Load:
    """Takes a step again and again, until the block ends."""

    def __init__(self, step):
        self._step, self._running, self.steps = step, True, 0

    async def __aenter__(self):
        self._task = asyncio.create_task(self._repeat())
        return self

    async def __aexit__(self, *_):
        self._running = False
        await self._task

    async def more(self, steps):
        goal = self.steps + steps
        await until(lambda: self.steps >= goal or (self._task.done() and self._task.result()))

    async def _repeat(self):
        while self._running:
            await self._step()
            self.steps += 1


async def test_a_rolling_deploy_offers_a_new_tool_only_once_every_executor_has_it(fleet):
    old = [await fleet.worker(toolbox("old")) for _ in range(2)]
    client, codes = await fleet.client(), Counter()

    async def agent(number):
        # A role of its own keeps the client from answering out of another session's listing.
        run = client.run(fleet.session(session_id=f"s{number % 8}", roles=[f"r{number}"]))
        for tool in await run.catalog():
            codes[tool.name, (await run.call(tool.name)).code] += 1

    async with Load(lambda: asyncio.gather(*(agent(8 * load.steps + n) for n in range(8)))) as load:
        while old:
            await fleet.worker(toolbox("old", "new"))
            await load.more(3)
            assert set(codes) == {("old", "OK")}
            await old.pop().drained()
        await until(lambda: codes["new", "OK"] >= 8)
    assert set(codes) == {("old", "OK"), ("new", "OK")}


def key_ids(session):
    header, payload, _ = session.dumps().split(".")[2:]
    wrapped = json.loads(decode_base64(payload))["cnf"]["jwe"].split(".")[0]
    return {json.loads(decode_base64(part))["kid"] for part in (header, wrapped)}


def listing(keys):
    return {key.id: key.active for key in keys._keys.values()}


async def test_keys_rotate_under_load_and_retired_ones_stop_working(fleet, shell):  # noqa: F811
    workers = [await fleet.worker(toolbox("book")) for _ in range(2)]
    client, codes, shell.env = await fleet.client(), Counter(), fleet.env
    before = fleet.session()

    async def keys(step, *purposes):
        """Take the step, and wait until the executors have read their file."""
        for purpose in purposes:
            assert (await shell("keys", step, purpose)).code == 0
        handed_out = listing(KeyFile(fleet.env["TOOLBUS_EXECUTOR_KEYS"], "executor").current())
        await until(lambda: all(listing(worker.pipeline.gate._keys) == handed_out for worker in workers))

    async def rejected(session, cause):
        result = await client.run(session).call("book", timeout=0.5)
        assert not result.ok
        await until(lambda: fleet.audit(reason=cause))

    async def calls():
        results = await asyncio.gather(*(client.run(fleet.session()).call("book") for _ in range(8)))
        codes.update(result.code for result in results)
        await asyncio.sleep(0.02)

    async with Load(calls) as load:
        await keys("rotate", "fleet", "signing", "audit")
        await keys("promote", "signing")
        await until(lambda: key_ids(fleet.session()) != key_ids(before))
        between = fleet.session()  # the new signing key, and the old fleet key
        await keys("promote", "fleet", "audit")
        await until(lambda: not key_ids(fleet.session()) & key_ids(before))
        await load.more(2)
        assert all([(await client.run(session).call("book")).ok for session in (before, between)])
        await keys("retire", "signing", "fleet", "audit")
        await asyncio.gather(rejected(before, "unknown_signing_key"), rejected(between, "unknown_fleet_key"))
        await load.more(2)
    assert set(codes) == {"OK"}

    for worker in workers:
        await worker.drained()
    batches = [AUDIT_BATCH.decode(record.value) for record in await fleet.records(topics.audit(fleet.name))]
    assert len({AUDIT_HEAD.decode(batch["head"])["key_id"] for batch in batches}) == 2
    verified = await fleet.command("audit", "verify")
    assert verified.returncode == 0, verified.stdout


async def test_a_missing_results_topic_fails_the_clients_start(fleet):
    with pytest.raises(BusError, match="toolbus topics apply --service new"):
        async with Client("new", fleet=fleet.name, kafka=fleet.env["TOOLBUS_KAFKA"]):
            pass
