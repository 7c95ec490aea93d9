"""Budgets, rates, fairness and switches."""

import asyncio
import time

import pytest

from tests.executor.shop import Shop, events_of, forever, redeliver, response
from tests.fleet import until
from toolbus import Rate, ToolError


def operator(h, tenant="*"):
    return h.client.operator(h.session(tenant=tenant, user="op", kind="operator"))


async def codes(run, tool, count):
    return [(await run.call(tool)).code for _ in range(count)]


async def test_a_run_has_25_rounds_and_200_calls(harness):
    h = await harness(Shop().add("look", "read").tools)

    assert await codes(h.run(), "look", 26) == ["OK"] * 25 + ["BUDGET_EXCEEDED"]
    round_ = await h.run().dispatch(response(*[("look", 0)] * 201))
    assert [result.reason for result in round_.results] == [""] * 200 + ["call_budget"]


async def test_the_envelope_sets_other_budgets_and_a_cap_for_the_session(harness):
    h = await harness(Shop().add("look", "read").tools)
    session = h.session(max_rounds=2, max_session_calls=3)

    assert await codes(h.client.run(session), "look", 3) == ["OK", "OK", "BUDGET_EXCEEDED"]
    renewed = h.run(session_id=session.id, max_session_calls=3)
    assert [(await renewed.call("look")).reason for _ in range(2)] == ["", "session_budget"]


async def test_mistakes_spend_the_budget_and_redeliveries_and_recorded_steps_do_not(harness):
    h = await harness(Shop().add("pay", "write").tools)
    run = h.run(max_calls=3)
    paid = await run.call("pay", step="1")
    await redeliver(h, paid)
    assert (await h.client.run(run.session, id=run.id).call("pay", step="1")).replayed

    assert await codes(run, "nope", 3) == ["TOOL_NOT_ALLOWED", "TOOL_NOT_ALLOWED", "BUDGET_EXCEEDED"]


@pytest.mark.parametrize(("by", "other_user"), [("user", "OK"), ("tenant", "RATE_LIMITED")])
async def test_a_rate_is_exact_over_any_window(harness, by, other_user):
    h = await harness(Shop().add("look", "read", rate=Rate(2, per=600, by=by)).tools)
    first = await h.run().call("look")
    await redeliver(h, first)
    h.clock.advance(400)
    assert (await h.run().call("look")).ok

    limited = await h.run().call("look")

    assert (limited.code, limited.effect) == ("RATE_LIMITED", "none")
    assert 100 < limited.retry_after <= 200
    assert "Try again in" in limited.text
    assert (await h.run(user="u2").call("look")).code == other_user
    assert (await h.run(tenant="other").call("look")).ok
    h.clock.advance(limited.retry_after)
    assert await codes(h.run(), "look", 2) == ["OK", "RATE_LIMITED"]


async def test_an_overall_rate_counts_all_tools_and_no_refused_call(harness):
    shop = Shop(rate=Rate(3, per=600, by="service")).add("a", "read", rate=Rate(1, per=600)).add("b", "read")
    run = (await harness(shop.tools)).run()

    assert [(await run.call(tool)).ok for tool in "aaabbb"] == [True, False, False, True, True, False]


async def test_concurrency_is_kept_and_tenants_take_turns(harness):
    shop = Shop()
    h = await harness(shop.add("slow", "read", shop.held, concurrency=1).tools, queue_seconds=60)
    await h.run().tools("openai")
    calls = [h.run().call("slow", {"n": 1}) for _ in range(5)] + [
        h.run(tenant="other").call("slow", {"n": 2})
    ]
    results = asyncio.gather(*calls)
    await shop.started()
    await asyncio.sleep(0.1)
    assert len(shop.ran) == 1
    shop.go.set()

    assert all(result.ok for result in await results)
    assert [n for _, n in shop.ran] == [1, 1, 2, 1, 1, 1]


async def test_a_call_waits_only_briefly_for_its_turn(harness):
    shop = Shop()
    h = await harness(shop.add("slow", "write", shop.held, concurrency=1).tools, queue_seconds=0.05)
    await h.run().call("slow", wait=0)
    await shop.started()

    result = await h.run().call("slow", {"n": 1})

    assert (result.code, result.effect, result.retry_after) == ("RATE_LIMITED", "none", 1)
    shop.go.set()


@pytest.mark.parametrize("plain", [False, True])
async def test_a_tenant_that_floods_a_hanging_tool_leaves_room_for_others(harness, plain):
    shop = Shop()
    add, held = (shop.add_plain, shop.held_plain) if plain else (shop.add, shop.held)
    add("tool", "read", *[held] * 8, "quick")
    h = await harness(shop.tools, max_calls=32, tenant_calls=8, tool_calls=16)
    flood = [asyncio.create_task(h.run(tenant="noisy").call("tool")) for _ in range(60)]
    await shop.started(8)

    assert (await h.run(tenant="quiet").call("tool")).value == "quick"
    shop.go.set()
    shop.go_plain.set()
    assert [result.code for result in await asyncio.gather(*flood)] == ["OK"] * 8 + ["RATE_LIMITED"] * 52


@pytest.mark.parametrize(
    ("kind", "name", "read", "write", "offered"),
    [
        ("tool", "look", "TOOL_DISABLED", "OK", ["pay"]),
        ("writes", "", "OK", "TOOL_DISABLED", ["look"]),
        ("service", "harness", "TOOL_DISABLED", "TOOL_DISABLED", []),
    ],
)
async def test_disabling(harness, kind, name, read, write, offered):
    h = await harness(Shop().add("look", "read").add("pay", "write").tools)
    assert (await operator(h, "acme").disable(kind, name)).code == "FORBIDDEN"
    assert (await operator(h).disable(kind, name, reason="incident")).ok
    h.clock.advance(100 * 24 * 3600)
    run = h.run()

    assert [(await run.call(tool)).code for tool in ("look", "pay")] == [read, write]
    assert [tool.name for tool in await run.catalog()] == offered
    assert [(s["kind"], s["reason"], s["by"]) for s in await operator(h).switches()] == [
        (kind, "incident", "op")
    ]
    await operator(h).enable(kind, name)
    assert all([(await run.call(tool, {"n": 1})).ok for tool in ("look", "pay")])


async def test_an_unrelated_switch_changes_no_refusal(harness):
    h = await harness(Shop().add("pay", "write").add("wire", "write", roles=["treasurer"]).tools)
    await operator(h, "other").disable("user", "nobody")
    results = [await h.run().call(tool, {"n": "1"}) for tool in ("made_up", "wire", "pay")]

    assert [(result.code, result.effect) for result in results] == [
        ("TOOL_NOT_ALLOWED", "none"),
        ("FORBIDDEN", "none"),
        ("INVALID_ARGS", "none"),
    ]


async def test_what_an_operator_is_refused_is_audited_as_denied(harness):
    h = await harness(Shop().add("pay", "write").tools)
    await operator(h).disable("tool", "pya")
    await operator(h).disable("user", "u1")
    await operator(h, "acme").disable("writes")
    await operator(h).settle("0" * 38, effect="none")

    assert [(event["code"], event["decision"], event["reason"]) for event in h.audit] == [
        ("NOT_FOUND", "deny", "no_such_tool"),
        ("INVALID_ARGS", "deny", "invalid_args"),
        ("FORBIDDEN", "deny", "wrong_operator"),
        ("NOT_FOUND", "deny", "nothing_to_settle"),
    ]


@pytest.mark.parametrize("kind", ["session", "user"])
async def test_revoking_holds_for_renewals_and_only_in_its_tenant(harness, kind):
    h = await harness(Shop().add("look", "read", "secret").tools)
    run = h.run(session_id="s1")
    before = await run.call("look")
    name = {"session": "s1", "user": "u1"}[kind]
    assert (await operator(h, "other").disable(kind, name, tenant="acme")).code == "FORBIDDEN"
    assert (await operator(h, "acme").disable(kind, name)).ok

    assert (await h.run(session_id="s1").call("look")).reason == f"{kind}_revoked"
    assert (await run.result(before.call_id)).code == "UNAUTHENTICATED"
    assert (await h.run(tenant="other", session_id="s1").call("look")).ok
    assert (await h.run().call("look")).ok == (kind == "session")
    assert await operator(h, "other").switches() == []


async def test_a_replayed_switch_does_not_undo_a_later_one(harness):
    h = await harness(Shop().add("pay", "write").tools)
    enabled = await operator(h).enable("writes")
    await operator(h).disable("writes")

    await redeliver(h, enabled)

    assert (await h.run().call("pay")).code == "TOOL_DISABLED"


async def test_a_tenant_whose_share_is_full_can_still_cancel_and_be_operated(harness):
    shop = Shop().add("slow", "read", forever)
    h = await harness(shop.tools, tenant_calls=1)
    run = h.run()
    pending = await run.call("slow", wait=0)
    await shop.started()

    assert (await operator(h, "acme").disable("user", "u2")).ok
    assert (await run.cancel(pending.call_id)).code == "CANCELLED"


async def test_calls_that_wait_for_a_lock_do_not_use_up_concurrency(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held, "quick", resource="x", concurrency=2).tools)
    for n in range(3):
        await h.run().call("pay", {"n": n}, wait=0)
    await shop.started()

    assert (await h.run(tenant="other").call("pay")).value == "quick"
    shop.go.set()
    await shop.started(4)


async def test_a_model_that_loops_on_a_disabled_tool_spends_its_budget(harness):
    h = await harness(Shop().add("pay", "write").tools)
    await operator(h).disable("writes")

    assert await codes(h.run(max_calls=2), "pay", 3) == ["TOOL_DISABLED"] * 2 + ["BUDGET_EXCEEDED"]


@pytest.mark.parametrize("roles", [["payer"], []], ids=["allowed", "refused"])
async def test_repeats_of_a_running_write_leave_room_for_others(harness, roles):
    shop = Shop()
    shop.add("pay", "write", shop.held, roles=["payer"]).add("look", "read")
    h = await harness(shop.tools, max_calls=16, tenant_calls=4, tool_calls=8)
    await h.run(roles=["payer"]).call("pay", idempotency_key="k", wait=0)
    await shop.started()
    run = h.run(roles=roles)
    repeats = [asyncio.create_task(run.call("pay", idempotency_key="k")) for _ in range(30)]

    turned_away = await asyncio.gather(*repeats[3:])

    assert {(result.reason, result.effect) for result in turned_away} == {("still_running", "unknown")}
    assert (await h.run(tenant="quiet").call("look")).ok
    shop.go.set()
    assert {result.effect for result in await asyncio.gather(*repeats[:3])} == {"applied"}
    assert (await run.result(turned_away[0].call_id)).effect == "applied"
    assert shop.ran == [("pay", 0), ("look", 0)]


async def test_a_repeat_beyond_its_tenants_share_runs_no_hook(harness):
    asked = []

    async def authorize(ctx, args):
        asked.append(args.n)
        return True

    shop = Shop().add("pay", "write", "paid", authorize=authorize).add("slow", "read", forever)
    run = (await harness(shop.tools, tenant_calls=1)).run()
    await run.call("pay", idempotency_key="k")
    await run.call("slow", wait=0)
    await shop.started(2)

    again = await run.call("pay", idempotency_key="k")

    assert (again.code, again.effect, again.value, asked) == ("OK", "applied", None, [0])


async def test_a_call_in_line_for_a_lock_hears_at_once_that_it_is_cancelled(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held, resource="x", timeout=600).tools)
    run = h.run()
    *_, last = [await run.call("pay", {"n": n}, wait=0) for n in range(3)]
    await shop.started()

    await run.cancel(last.call_id)

    assert (await until(lambda: events_of(h, last)))[0]["code"] == "CANCELLED"
    shop.go.set()
    await shop.started(2)


@pytest.mark.parametrize(
    ("effect", "options", "code"),
    [("read", {}, "CANCELLED"), ("write", {"idempotent": True}, "OUTCOME_UNKNOWN")],
)
async def test_cancelling_ends_the_pause_before_a_second_attempt(harness, effect, options, code):
    shop = Shop().add(
        "try", effect, ToolError("RETRYABLE", "Later.", retry_after=500), timeout=600, **options
    )
    run = (await harness(shop.tools)).run()
    pending = await run.call("try", wait=0)
    await shop.started()

    result = await run.cancel(pending.call_id)
    assert (result.code, result.retry_after, len(shop.ran)) == (code, None, 1)


async def test_many_revocations_are_listed_whole_and_only_to_their_tenant(harness):
    h = await harness(Shop().add("look", "read").tools)
    names = sorted(f"s{n}" for n in range(250))
    await asyncio.gather(*(operator(h, "acme").disable("session", name) for name in names))
    await operator(h, "other").disable("user", "u")
    await operator(h).disable("writes")

    listed = {tenant: await operator(h, tenant).switches() for tenant in ("*", "acme", "other")}

    assert [s["name"] for s in listed["*"]] == [*names, "u", ""]
    assert [s["name"] for s in listed["acme"]] == [*names, ""]
    assert [s["kind"] for s in listed["other"]] == ["user", "writes"]


async def test_a_hook_is_not_blamed_for_the_time_that_its_process_stood_still(harness):
    async def authorize(ctx, args):
        asyncio.get_running_loop().call_soon(time.sleep, 1.5)
        for _ in range(5):
            await asyncio.sleep(0.001)
        return True

    h = await harness(Shop().add("look", "read", authorize=authorize, timeout=1).tools)

    assert (await h.run().call("look", timeout=60)).ok
