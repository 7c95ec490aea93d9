"""The loop itself, and two models to run it on."""

import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from toolbus import Run

Message = dict[str, Any]
Model = Callable[[list[Message], list[dict[str, Any]]], Awaitable[Message]]

MOST_ROUNDS = 10


async def answer(run: Run, model: Model, question: str) -> str:
    messages: list[Message] = [{"role": "user", "content": question}]
    for _ in range(MOST_ROUNDS):
        reply = await model(messages, await run.tools("openai"))
        round_ = await run.dispatch(reply)
        if not round_.results:
            return reply["content"] or ""
        for call, result in zip(reply["tool_calls"], round_.results, strict=True):
            print(f"{call['function']['name']!r}: {result.code}")
        messages += [reply, *round_.messages]
    return f"No answer after {MOST_ROUNDS} rounds."


async def openai_model(messages: Any, tools: Any) -> Message:
    from openai import AsyncOpenAI

    async with AsyncOpenAI() as openai:
        name = os.environ.get("OPENAI_MODEL", "gpt-4o-mini")
        response = await openai.chat.completions.create(model=name, messages=messages, tools=tools)
    return response.choices[0].message.to_dict()


async def scripted_model(messages: list[Message], tools: list[dict[str, Any]]) -> Message:
    """Asks for two accounts, of which one is another tenant's, and repeats what it is told."""
    if results := [message["content"] for message in messages if message["role"] == "tool"]:
        return {"role": "assistant", "content": "\n".join(results)}
    calls = [
        {
            "id": f"call_{account}",
            "type": "function",
            "function": {"name": "lookup_account", "arguments": json.dumps({"accountId": account})},
        }
        for account in ("acct_eu_1", "acct_us_1")
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}
