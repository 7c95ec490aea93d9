"""`run.tools` and `run.dispatch`, through the whole pipeline."""

import json

import pytest

from tests.arguments import bfcl
from tests.providers.test_responses import RECORDED
from toolbus import Refused, Toolbox, ToolError
from toolbus.providers import FORMATS, read_response
from toolbus.testing import Harness

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def names_in(format, definitions):
    if format == "gemini":
        definitions = definitions[0]["functionDeclarations"]
    return [(tool.get("function") or tool.get("toolSpec") or tool)["name"] for tool in definitions]


def response_of(format, calls):
    """A response with these (name, arguments), and the check of the messages that answer it."""
    text = [{"name": name, "arguments": json.dumps(args)} for name, args in calls]
    chat = {"role": "assistant", "tool_calls": [{"id": "c", "function": call} for call in text]}
    uses = [{"name": name, "input": args} for name, args in calls]
    parts = [{"functionCall": {"name": name, "args": args}} for name, args in calls]
    blocks = [{"toolUse": {"toolUseId": "c", **use}} for use in uses]
    response, provider = {
        "openai": ({"choices": [{"message": chat}]}, "openai_chat"),
        "openai-responses": (
            {"output": [{"type": "function_call", "call_id": "c", **call} for call in text]},
            "openai_responses",
        ),
        "anthropic": (
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", **use} for use in uses]},
            "anthropic",
        ),
        "gemini": ({"candidates": [{"content": {"role": "model", "parts": parts}}]}, "gemini"),
        "bedrock": ({"output": {"message": {"role": "assistant", "content": blocks}}}, "bedrock_converse"),
    }[format]
    return response, RECORDED[provider][2]


@pytest.fixture
async def h():
    async def double(ctx, args):
        if args["n"] < 0:
            raise ToolError("NOT_FOUND", "No such number.")
        harness.ran.append(args["n"])
        return args["n"] * 2

    tools = Toolbox()
    for name, options in {
        "math.double": {"effect": "read", "roles": []},
        "2nd": {"effect": "write", "roles": [], "repeatable": True},
        "hidden": {"effect": "read", "roles": ["admin"]},
    }.items():
        tools.add(name, description="Double it.", schema=NUMBER, handler=double, **options)
    async with Harness(tools) as harness:
        harness.ran = []
        yield harness


@pytest.mark.parametrize("format", FORMATS)
async def test_names_go_there_and_back_and_a_failure_stops_no_other_call(h, format):
    run = h.run()
    read, write = names_in(format, await run.tools(format))
    assert read.startswith("math_double_") and write.startswith("_2nd_")
    calls = [(read, 1), (read, -1), ("absent", 1), ("toolbus.cancel", 1), (write, "x"), (write, 3)]
    response, checked = response_of(format, [(name, {"n": n}) for name, n in calls])
    round_ = await run.dispatch(response)
    codes = ["OK", "NOT_FOUND", "TOOL_NOT_ALLOWED", "TOOL_NOT_ALLOWED", "INVALID_ARGS", "OK"]
    assert [result.code for result in round_.results] == codes
    assert [text for _, text, _ in checked(round_.messages)] == [result.text for result in round_.results]
    assert [event["tool"] for event in h.audit if event["code"] == "OK"] == ["math.double", "2nd"]


@pytest.mark.parametrize("format", FORMATS)
async def test_a_response_without_calls_is_an_empty_round(h, format):
    round_ = await h.run().dispatch(response_of(format, [])[0])
    assert (round_.results, round_.messages, h.audit) == ([], [], [])


async def test_the_catalog_follows_the_session(h):
    assert names_in("openai", await h.run(roles=["admin"], tools=["hidden"]).tools("openai")) == ["hidden"]
    with pytest.raises(ValueError, match="Unknown format"):
        await h.run().tools("llama")
    expired = h.run(ttl=1)
    h.clock.advance(600)
    with pytest.raises(Refused, match="UNAUTHENTICATED"):
        await expired.tools("openai")


async def test_dispatching_a_step_again_runs_no_write_again(h):
    session = h.session()
    response, _ = response_of("openai", [("2nd", {"n": 1})] * 2)
    first = await h.client.run(session, id="m1").dispatch(response, step="s1")
    again = await h.client.run(session, id="m1").dispatch(response, step="s1")
    assert (h.ran, again.messages) == ([1, 1], first.messages)
    await h.client.run(session, id="m1").dispatch(response)
    assert h.ran == [1] * 4


@pytest.mark.parametrize("harness", ["real redis"], indirect=True)
async def test_every_recorded_body_dispatches(harness):
    bodies = [
        (line["body"], checked)
        for provider, (_, _, checked) in RECORDED.items()
        for line in bfcl.lines(bfcl.folder("provider-responses") / f"{provider}.jsonl")
    ]
    tools, anything = Toolbox(), {"type": "object", "additionalProperties": True}
    for name in {call.name for body, _ in bodies for call in read_response(body).calls}:

        async def echo(ctx, args, name=name):
            return [name, args]

        tools.add(name, description="Echo.", schema=anything, handler=echo, effect="read", roles=[])
    h = await harness(tools)
    session = h.session()
    for body, checked in bodies:
        round_ = await h.client.run(session).dispatch(body)
        answers = zip(read_response(body).calls, checked(round_.messages), strict=True)
        for call, (id_, text, failed) in answers:
            arguments = json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
            assert (id_, json.loads(text)) == (call.provider_id, [call.name, arguments])
            assert not failed
    assert len(bodies) == 163
