"""What an agent service may ask: which tools there are, and what became of a call."""

import asyncio
import time
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import orjson
from pydantic import BaseModel, Field

from toolbus_schemas.catalog import Builtin

from ..calls import Call
from ..gate import barred
from ..outcomes import outcome_for
from ..tools import Tool
from .registry import CallId, builtin

if TYPE_CHECKING:
    from ..pipeline import Pipeline

_PAGE_BYTES = 400_000


class ToolsArgs(BaseModel):
    start: int | None = Field(None, ge=0)  # without it, no tool is listed


class About(BaseModel):
    call_id: CallId


class ResultArgs(About):
    wait: float = Field(0, ge=0, le=20)
    decision: bool = False  # wait for an approver too


@builtin(Builtin.TOOLS, ToolsArgs, "any")
async def tools(pipeline: Pipeline, call: Call, args: ToolsArgs) -> dict[str, Any]:
    offered = await _offered(pipeline, call)
    digest = sha256(b"".join(tool.listing_digest for tool in offered)).hexdigest()
    entries: list[bytes] = []
    size = 0
    for tool in () if args.start is None else offered[args.start :]:
        size += len(tool.listing)
        if entries and size > _PAGE_BYTES:
            break
        entries.append(tool.listing)
    listed = orjson.loads(b"[%b]" % b",".join(entries))
    return {"digest": digest, "count": len(offered), "tools": listed, "time": pipeline.clock()}


async def _offered(pipeline: Pipeline, call: Call) -> list[Tool]:
    ledger, caller = pipeline.ledger, call.caller
    roster, switches = await asyncio.gather(
        ledger.roster(), ledger.ask(ledger.shard(caller.spread), "switches")
    )
    off = {(switch["kind"], switch["name"]) for switch in map(orjson.loads, switches)}
    if ("service", caller.service) in off:
        return []
    return [
        tool
        for name, tool in pipeline.toolbox.tools.items()
        if not (tool.unavailable or barred(caller, tool) or ("tool", name) in off)
        and not (tool.write and ("writes", "") in off)
        # During a rolling deploy, a new tool waits until every executor has it.
        and all(name in names for names in roster)
    ]


@builtin(Builtin.RESULT, ResultArgs, "agent")
async def result(pipeline: Pipeline, call: Call, args: ResultArgs) -> dict[str, Any]:
    return await _ask_after(pipeline, call, args.call_id, args.wait, decision=args.decision)


@builtin(Builtin.CANCEL, About, "agent")
async def cancel(pipeline: Pipeline, call: Call, args: About) -> dict[str, Any]:
    return await _ask_after(pipeline, call, args.call_id, 5, cancel=True)


@builtin(Builtin.RESUME, About, "agent")
async def resume(pipeline: Pipeline, call: Call, args: About) -> None:
    raise AssertionError("The pipeline turns a resume into the write that it names.")


async def _ask_after(
    pipeline: Pipeline, call: Call, call_id: str, wait: float, cancel: bool = False, decision: bool = False
) -> dict[str, Any]:
    call.subject, record_id = call_id, call.caller.record_id(call_id)
    ends, pause = time.monotonic() + min(wait, call.deadline / 1000 - pipeline.clock() - 1), 0.005
    while True:
        verdict = await pipeline.ledger.ask_after(call, call_id, cancel)
        seen = verdict.seen
        if cancel and seen and seen.state != "running":
            pipeline.waits.wake(record_id)  # it may be in line for a lock
            if seen.head.get("why") == "cancelled" and "terms" in seen.head and (request := seen.request):
                pipeline.recall.audit_ending(request, seen)
        if verdict.kind == "forgotten":
            return outcome_for("forgotten").as_value()
        out_of_time = time.monotonic() >= ends or pipeline.waits.leaving
        if seen and seen.state != "running" and (seen.state != "pending" or not decision or out_of_time):
            return (await pipeline.recall.outcome_of_earlier(call, seen)).as_value()
        if seen and cancel:
            # Another executor hears of it when it next renews its lease.
            for execution in pipeline.running.values():
                if execution.call.record_id == seen.id and not execution.call.tool.builtin:
                    execution.cancel()
        if out_of_time:
            return outcome_for("pending").as_value()
        await pipeline.waits.sleep(seen.id if seen else record_id, min(pause, ends - time.monotonic()))
        pause = min(2 * pause, pipeline.waits.longest_sleep())
