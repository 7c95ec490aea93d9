"""What a call through MCP means, with the official client."""

import asyncio
import re

import mcp
import pytest

from tests.fleet import until
from tests.mcp.shop import SEAT, Shop, about
from toolbus.mcp.server import mcp_server
from toolbus.testing import Harness


@pytest.fixture
async def shop():
    shop = Shop()
    async with Harness(shop.tools) as shop.harness:
        shop.session = shop.harness.session()
        yield shop


def connect(shop, session=None):
    """Each is a new server, as after a restart."""
    return mcp.Client(mcp_server(shop.harness.client, lambda _: session or shop.session))


async def call(shop, name, arguments=SEAT, session=None, **more):
    async with connect(shop, session) as client:
        return await client.call_tool(name, arguments, **more)


def ticket_in(result):
    return {"toolbus_repeat": re.search(r'"toolbus_repeat": "(\w+)"', result.content[-1].text)[1]}


def supervisor(shop):
    harness = shop.harness
    return harness.client.approvals(harness.session(user="sue", roles=["supervisor"], kind="approver"))


async def test_the_listing_is_the_sessions_and_annotations_follow_the_effect(shop):
    async with connect(shop) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}

    hints = {
        name: {key.removesuffix("_hint") for key, on in tool.annotations if on}
        for name, tool in tools.items()
    }
    assert hints == {
        "look": {"read_only", "idempotent"},
        "browse": {"read_only", "idempotent", "open_world"},
        "book": {"destructive"},
        "cancel": {"destructive", "idempotent"},
        "mail": {"destructive", "open_world"},
        "pay": {"destructive"},
    }
    assert list(tools["look"].input_schema["properties"]) == ["seat", "window", "meal"]
    assert list(tools["book"].input_schema["properties"]) == ["seat", "window", "meal", "toolbus_repeat"]


async def test_errors_are_results_that_a_model_can_read(shop):
    results = [
        await call(shop, "book", {"seat": 1}),
        await call(shop, "book", {"seat": "taken"}),
        await call(shop, "audit"),
        await call(shop, "toolbus.tools", {}),
    ]

    codes = ["INVALID_ARGS", "PRECONDITION_FAILED", "FORBIDDEN", "TOOL_NOT_ALLOWED"]
    assert [(r.is_error, about(r)["code"], about(r)["effect"]) for r in results] == [
        (True, code, "none") for code in codes
    ]
    assert "seat" in results[0].content[0].text
    assert shop.ran == []


async def test_untrusted_output_comes_only_inside_its_fence(shop):
    result = await call(shop, "browse")

    assert result.structured_content is None
    assert "<untrusted-" in result.content[0].text


async def test_a_long_connection_outlasts_the_run_budgets_but_not_the_sessions(shop):
    session = shop.harness.session(max_rounds=3, max_calls=3, max_session_calls=30)
    async with connect(shop, session) as client:
        results = [await client.call_tool("book", {"seat": str(number)}) for number in range(31)]

    assert [about(result)["code"] for result in results] == ["OK"] * 30 + ["BUDGET_EXCEEDED"]


@pytest.mark.parametrize("tool", ["book", "mail"])
async def test_a_resent_write_runs_once(shop, tool):
    first = await call(shop, tool, {"seat": "1A", "window": True})
    await call(shop, "cancel")
    renewed = shop.harness.session(session_id=shop.session.id)
    again = await call(shop, tool, {"window": True, "seat": "1A"}, renewed)

    assert shop.ran == [tool, "cancel"]
    assert first.structured_content == {"user": "u1", "number": 1}
    assert (again.is_error, again.content[0], about(again)["replayed"]) == (False, first.content[0], True)
    assert again.content[1].text.startswith("Not run again")


async def test_a_null_that_clears_a_field_makes_another_write(shop):
    results = [
        await call(shop, "book", SEAT | more)
        for more in ({}, {"meal": None}, {"meal": None}, {"window": None})
    ]
    assert [(about(r)["code"], about(r)["replayed"]) for r in results] == [("OK", False)] * 2 + [
        ("OK", True)
    ] * 2
    await call(shop, "book", SEAT | {"meal": None} | ticket_in(results[2]))
    assert shop.ran == ["book"] * 3


async def test_the_key_of_a_write_with_a_null_does_not_rest_on_another_calls_fate(shop):
    desk, cleared = supervisor(shop), SEAT | {"meal": None}
    for arguments in (SEAT, cleared):
        await call(shop, "pay", arguments)
    first, second = sorted(await desk.list(), key=lambda request: len(request.arguments))
    await desk.decide(second.id, approve=True)
    await call(shop, "pay", cleared)
    await desk.decide(first.id, approve=False)
    assert (about(await call(shop, "pay", cleared))["replayed"], shop.ran) == (True, ["pay"])


async def test_a_write_that_the_client_gave_up_on_answers_its_resend(shop):
    shop.open.clear()
    async with connect(shop) as client:
        abandoned = asyncio.create_task(client.call_tool("book", SEAT))
        await until(lambda: shop.ran)
        abandoned.cancel()
        resent = asyncio.create_task(client.call_tool("book", SEAT))
        await client.list_tools()
        shop.open.set()

        assert about(await resent)["effect"] == "applied"
    assert shop.ran == ["book"]


async def test_a_deliberate_repeat_runs_and_its_resend_does_not(shop):
    await call(shop, "book")
    await call(shop, "cancel")
    ticket = ticket_in(await call(shop, "book"))

    second, resent = await call(shop, "book", SEAT | ticket), await call(shop, "book", SEAT | ticket)
    assert (about(second)["replayed"], about(resent)["replayed"]) == (False, True)
    assert shop.ran == ["book", "cancel", "book"]

    await call(shop, "book", SEAT | ticket_in(resent))
    assert shop.ran.count("book") == 3


async def test_a_model_cannot_make_up_a_ticket(shop):
    for tool in ("book", "cancel"):
        await call(shop, tool)
    of_another_call = ticket_in(await call(shop, "cancel"))["toolbus_repeat"]

    for ticket in ("", "2", "0" * 16, "é" * 16, None, True, of_another_call):
        assert about(await call(shop, "book", SEAT | {"toolbus_repeat": ticket}))["replayed"]
    assert shop.ran == ["book", "cancel"]


async def test_reads_and_other_sessions_are_not_repeats(shop):
    for session in (shop.session, shop.harness.session()):
        for tool in ("look", "book"):
            await call(shop, tool, session=session)
    await call(shop, "look")

    assert shop.ran == ["look", "book", "look", "book", "look"]


async def test_a_host_can_give_its_own_key(shop):
    results = [await call(shop, "book", meta={"toolbus/idempotencyKey": key}) for key in "aab"]

    assert [result.structured_content["number"] for result in results] == [1, 1, 2]
    async with connect(shop) as client:
        with pytest.raises(mcp.MCPError, match="toolbus/idempotencyKey must be a string"):
            await client.call_tool("book", SEAT, meta={"toolbus/idempotencyKey": 7})


async def test_calling_again_after_the_approval_runs_it_once(shop):
    async with connect(shop) as client:
        asked, joined = await client.call_tool("pay", SEAT), await client.call_tool("pay", SEAT)
        (request,) = await supervisor(shop).list()
        assert about(asked)["approvalId"] == about(joined)["approvalId"] == request.id
        assert (asked.is_error, shop.ran) == (True, [])
        await supervisor(shop).decide(request.id, approve=True)

        results = await asyncio.gather(client.call_tool("pay", SEAT), call(shop, "pay"))
    resent = await call(shop, "pay")

    assert sorted(about(result)["replayed"] for result in results) == [False, True]
    assert [about(result)["effect"] for result in (*results, resent)] == ["applied"] * 3
    assert about(await call(shop, "pay", SEAT | ticket_in(resent)))["code"] == "APPROVAL_REQUIRED"
    assert shop.ran == ["pay"]


async def test_a_denial_is_told_with_its_reason(shop):
    async with connect(shop) as client:
        asked = await client.call_tool("pay", SEAT)
        await supervisor(shop).decide(about(asked)["approvalId"], approve=False, reason="Too dear.")
        denied = await client.call_tool("pay", SEAT)

        assert about(denied)["code"] == "APPROVAL_DENIED"
        assert "Too dear." in denied.content[0].text
        assert await supervisor(shop).list() == []
        assert about(await client.call_tool("pay", SEAT))["code"] == "APPROVAL_REQUIRED"
    assert shop.ran == []
