"""Recorded GPT-4o conversations, one run for each user turn."""

import asyncio
import json

import pytest

from tests.arguments import bfcl
from toolbus import Toolbox, ToolError

WRITES = ("book_", "cancel_", "update_", "send_")


@pytest.mark.parametrize("harness", ["real redis"], indirect=True)
async def test_every_call_reaches_its_handler_and_gives_the_recorded_result(harness):
    recordings = json.loads((bfcl.folder("tau-airline-trajectories") / "gpt-4o-airline.json").read_text())
    calls = [call for r in recordings for message in r["traj"] for call in message.get("tool_calls") or ()]
    due, tools = {}, Toolbox()
    for name in {call["function"]["name"] for call in calls}:

        async def recorded(ctx, args, name=name):
            function, answer = due.pop(ctx.user)
            assert (name, args) == (function["name"], json.loads(function["arguments"]))
            if answer.startswith("Error"):
                raise ToolError("PRECONDITION_FAILED", answer)
            return answer

        tools.add(
            name,
            description="As recorded.",
            schema={"type": "object", "additionalProperties": True},
            handler=recorded,
            effect="write" if name.startswith(WRITES) else "read",
            roles=[],
            max_result_chars=20_000,
        )
    h = await harness(tools)
    differences = []

    async def replay(user, messages):
        session = h.session(user=user, max_rounds=50)
        for message, following in zip(messages, [*messages[1:], None], strict=True):
            if message["role"] == "user":
                run = h.client.run(session)
            elif message.get("tool_calls"):
                [call], answer = message["tool_calls"], following["content"]
                due[user] = call["function"], answer
                round_ = await run.dispatch(message)
                [result], [reply] = round_.results, round_.messages
                assert reply["tool_call_id"] == following["tool_call_id"]
                got = result.message if answer.startswith("Error") else reply["content"]
                if due.pop(user, None) or got != answer or result.replayed:
                    differences.append((user, call["function"]["name"], result, got, answer))

    await asyncio.gather(*(replay(f"u{n}", recording["traj"]) for n, recording in enumerate(recordings)))
    assert differences == []
    assert len(h.audit) == len(calls) == 572
