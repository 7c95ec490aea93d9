"""The tools of the chaos workload. Their backend is a journal, which knows nothing of the ledger."""

import asyncio
import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tests.chaos.history import Journal
from tests.chaos.terms import APPROVED, IDEMPOTENT, RATE_CALLS, RATE_SECONDS, RATED
from toolbus import Approval, Rate, Toolbox, ToolError
from toolbus_schemas.ids import times_of

tools = Toolbox()
backend = Journal(Path(os.environ["CHAOS_EFFECTS"]))


class Job(BaseModel):
    intent: str
    seconds: float = 0
    resources: list[str] = []
    mishap: Literal["", "refuse", "fail_before", "fail_after"] = ""


def receipt(ctx, job):
    return {"tenant": ctx.tenant, "intent": job.intent}


@contextmanager
def attempt(ctx, job, tool):
    """Gives the function that has the effect."""
    name = os.urandom(8).hex()
    facts = (ctx.tenant, job.intent, tool, ctx.call_id, ctx.idempotency_key, os.getpid())
    backend.add("start", name, *facts, time.time(), times_of(ctx.call_id)[0] / 1000, job.resources)

    def apply():
        if job.mishap == "refuse":
            raise ToolError("PRECONDITION_FAILED")
        if job.mishap != "fail_before":
            backend.add("applied", name, time.time(), ctx.idempotency_key)
        if job.mishap:
            raise ToolError("TOOL_FAILED")

    try:
        yield apply
    finally:
        backend.add("end", name, time.time())


def add_write(name, plain=False, **options):
    async def write(ctx, job: Job):
        with attempt(ctx, job, name) as apply:
            await asyncio.sleep(job.seconds / 2)
            apply()
            await asyncio.sleep(job.seconds / 2)
        return receipt(ctx, job)

    def write_in_thread(ctx, job: Job):
        with attempt(ctx, job, name) as apply:
            time.sleep(job.seconds / 2)
            apply()
            time.sleep(job.seconds / 2)
        return receipt(ctx, job)

    register = tools.tool(name=name, description="Write.", effect="write", roles=[], **options)
    register(write_in_thread if plain else write)


def look_for_effect(ctx, job):
    if f',"{ctx.idempotency_key}"]'.encode() in backend.path.read_bytes():
        return receipt(ctx, job)
    return None


def resources(ctx, job):
    return job.resources


add_write("append", resource=resources)
add_write("append_plain", plain=True, resource=resources)
add_write("charge", resource=resources, reconcile=look_for_effect)
add_write(IDEMPOTENT, resource=resources, idempotent=True)
add_write(APPROVED, resource=resources, approval=Approval(roles=["supervisor"]))
add_write(RATED, rate=Rate(RATE_CALLS, per=RATE_SECONDS, by="tenant"))
add_write("overrun", plain=True, resource=resources, timeout=0.2)


@tools.tool(effect="read", roles=[])
async def read(ctx, job: Job):
    """Read."""
    return receipt(ctx, job)


@tools.tool(effect="read", roles=[])
def read_plain(ctx, job: Job):
    """Read in a thread."""
    return receipt(ctx, job)


@tools.tool(effect="read", roles=[], cache=30)
async def read_cached(ctx, job: Job):
    """Read, or take the run's earlier answer."""
    return receipt(ctx, job)
