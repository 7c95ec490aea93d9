"""Runs each example of docs/agents.md."""

import ast
import asyncio
import re

import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.models.test import TestModel as CallsTools

from tests.fleet import ROOT
from tests.frameworks.shop import Shop

PAGE = (ROOT / "docs" / "agents.md").read_text()


class Chat(FakeMessagesListChatModel):
    def bind_tools(self, tools):
        return self


def example(heading):
    return re.search(rf"# {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]


async def execute(heading, **names):
    running = eval(compile(example(heading), heading, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if running:
        await running
    return names


def refund_then_done():
    return Chat(
        responses=[AIMessage("", tool_calls=[{"name": "refund", "args": {}, "id": "a"}]), AIMessage("")]
    )


@pytest.mark.parametrize(
    "heading, model",
    [
        (
            "OpenAI Agents SDK",
            lambda: ScriptedModel([[function_call("refund", {}, call_id="a")], [assistant_message("done")]]),
        ),
        ("pydantic-ai", lambda: CallsTools(call_tools=["refund"])),
        ("LangGraph", refund_then_done),
    ],
)
async def test_a_framework_pauses_and_resumes(shop, heading, model):
    async def wait_for_approver(ids):
        assert shop.done == []
        assert (await shop.desk.decide(*ids, approve=True)).ok

    names = {"client": shop.harness.client, "session": shop.session(), "checkpointer": InMemorySaver()}
    await execute(heading, model=model(), wait_for_approver=wait_for_approver, **names)
    assert shop.done == ["refund 0"]


async def test_the_clients_examples_run_on_a_fleet(fleet, monkeypatch):
    async def ask_model(messages, tools):
        calls = [{"id": "a", "function": {"name": "book", "arguments": '{"n": 4}'}}]
        return {"role": "assistant", "tool_calls": calls if len(messages) == 1 else None}

    shop = Shop()
    await fleet.worker(shop.tools)
    for name, value in fleet.env.items():
        monkeypatch.setenv(name, value)
    session = (await execute("Sessions and runs"))["session"]
    await execute("One call", session=session)
    await asyncio.to_thread(exec, example("Blocking client"), {"session": session})
    client = await fleet.client()
    for heading in ("Deadlines and long calls", "Steps and host keys", "Providers"):
        await execute(heading, client=client, session=session, ask_model=ask_model)
    assert [entry for entry in shop.done if "book" in entry] == ["book 1", "book 2", "book 3", "book 4"]
