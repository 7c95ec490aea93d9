"""A toolbox whose handlers do what each test tells them, and the wire beneath the client."""

import asyncio
import threading

from pydantic import BaseModel

from tests.fleet import until
from toolbus import Toolbox
from toolbus_schemas import topics


class Args(BaseModel):
    n: int = 0


class Shop:
    """`ran` lists each start of a handler as (tool, n)."""

    def __init__(self, **options):
        self.tools = Toolbox(**options)
        self.ran, self.keys = [], []
        self.go, self.go_plain = asyncio.Event(), threading.Event()

    def add(self, name, effect, *script, **options):
        """Each start takes the next step of `script`, and the last one repeats.

        A step is an exception to raise, an async function to await, or a value to return.
        """
        steps = list(script)

        async def handler(ctx, args: Args):
            step = self._start(name, ctx, args, steps)
            return await step() if callable(step) else step

        self.tools.tool(name=name, effect=effect, **{"roles": []} | options)(handler)
        return self

    def add_plain(self, name, effect, *script, **options):
        steps = list(script)

        def handler(ctx, args: Args):
            step = self._start(name, ctx, args, steps)
            return step() if callable(step) else step

        self.tools.tool(name=name, effect=effect, **{"roles": []} | options)(handler)
        return self

    async def held(self):
        await self.go.wait()
        return "released"

    def held_plain(self):
        assert self.go_plain.wait(120)
        return "released"

    async def started(self, count=1):
        await until(lambda: len(self.ran) >= count)

    def _start(self, name, ctx, args, steps):
        self.ran.append((name, args.n))
        self.keys.append(ctx.idempotency_key)
        step = (steps.pop(0) if len(steps) > 1 else steps[0]) if steps else {"run": len(self.ran)}
        if isinstance(step, BaseException):
            raise step
        return step


async def forever():
    await asyncio.Event().wait()


def response(*calls):
    """An Anthropic message with these (tool, n) calls, whose ids are all the same."""
    blocks = [{"type": "tool_use", "id": "same", "name": tool, "input": {"n": n}} for tool, n in calls]
    return {"role": "assistant", "content": blocks}


def record_of(h, result):
    calls = next(records for topic, records in h.bus.records.items() if topic.endswith(".calls"))
    return next(record for record in calls if result.call_id.encode() in record.value)


async def redeliver(h, result):
    """Deliver the result's call again, and give the audit event of that."""
    record, before = record_of(h, result), len(events_of(h, result))
    h.bus.send(record.topic, 0, record.key, record.value)
    return (await until(lambda: events_of(h, result)[before:]))[0]


def events_of(h, result):
    return [event for event in h.audit if event["call_id"] == result.call_id]


async def resend(fleet, call_id, times=1):
    """Put a call's record on Kafka again."""
    topic = topics.calls(fleet.name)
    record = next(record for record in await fleet.records(topic) if call_id.encode() in record.value)
    publisher = await fleet.bus.publisher()
    for number in range(times):
        await publisher.send(topic, (record.partition + number) % 4, record.key, record.value)
    await publisher.close()
