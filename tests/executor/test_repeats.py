"""Each row of the table of repeats."""

import asyncio

import pytest

from tests.executor.shop import Shop, events_of, forever, redeliver, response
from tests.fleet import until
from toolbus import Client, Toolbox, ToolError
from toolbus.providers import portable_name


@pytest.fixture
def shop():
    return Shop().add("book", "write").add("cancel", "write").add("look", "read", cache=30)


@pytest.mark.parametrize("tool", ["book", "look"])
async def test_the_same_call_id_runs_once(harness, shop, tool):
    h = await harness(shop.tools)
    result = await h.run().call(tool)

    again = await redeliver(h, result)

    assert shop.ran == [(tool, 0)]
    assert (again["code"], again["effect"], again["replayed"]) == ("OK", result.effect, False)


async def test_a_host_key_gives_the_stored_result_in_any_session_for_a_day(harness, shop):
    h = await harness(shop.tools)
    first = await h.run().call("book", idempotency_key="k")
    h.clock.advance(23 * 3600)
    again = await h.run().call("book", idempotency_key="k")

    assert (again.value, again.text, again.effect, again.replayed) == (
        first.value,
        first.text,
        "applied",
        True,
    )
    assert len(shop.ran) == 1
    h.clock.advance(25 * 3600)
    assert not (await h.run().call("book", idempotency_key="k")).replayed


async def test_a_host_key_with_other_arguments_or_another_tool_conflicts(harness, shop):
    run = (await harness(shop.tools)).run()
    await run.call("book", {"n": 1}, idempotency_key="k")

    for tool, n in (("book", 2), ("cancel", 1)):
        result = await run.call(tool, {"n": n}, idempotency_key="k")
        assert (result.code, result.effect) == ("IDEMPOTENCY_CONFLICT", "none")
    assert shop.ran == [("book", 1)]


async def test_a_host_key_belongs_to_one_user_of_one_tenant(harness, shop):
    h = await harness(shop.tools)
    for who in ({}, {"user": "u2"}, {"tenant": "other"}):
        assert not (await h.run(**who).call("book", idempotency_key="k")).replayed
    assert len(set(shop.keys)) == 3


async def test_a_host_key_runs_again_after_no_effect(harness):
    shop = Shop().add("book", "write", ToolError("PRECONDITION_FAILED"), "booked")
    run = (await harness(shop.tools)).run()

    assert (await run.call("book", idempotency_key="k", step="s")).effect == "none"
    assert (await run.call("book", idempotency_key="k", step="s")).value == "booked"
    assert shop.keys[0] == shop.keys[1]


async def test_a_host_key_used_at_the_same_moment_runs_once(harness, shop):
    h = await harness(shop.tools)
    results = await asyncio.gather(*(h.run().call("book", idempotency_key="k") for _ in range(5)))

    assert len(shop.ran) == 1
    assert sorted(result.replayed for result in results) == [False] + [True] * 4


@pytest.mark.parametrize("repeatable", [False, True])
async def test_the_same_write_as_an_unknown_one_stays_unknown_for_that_user(harness, repeatable):
    shop = Shop().add("pay", "write", RuntimeError(), "paid", repeatable=repeatable)
    h = await harness(shop.tools)
    assert (await h.run().call("pay")).code == "OUTCOME_UNKNOWN"
    h.clock.advance(90 * 24 * 3600)

    for options in ({}, {"idempotency_key": "new"}):
        again = await h.run().call("pay", **options)
        assert (again.code, again.effect, again.replayed) == ("OUTCOME_UNKNOWN", "unknown", True)
    assert len(shop.ran) == 1
    assert (await h.run().call("pay", {"n": 1})).ok
    assert (await h.run(user="u2").call("pay")).ok


async def test_the_same_write_in_a_new_run_waits_to_see_whether_the_first_becomes_unknown(harness):
    shop = Shop().add("pay", "write", forever, timeout=0.3)
    h = await harness(shop.tools)
    results = await asyncio.gather(h.run().call("pay"), h.run().call("pay"))

    assert [result.code for result in results] == ["OUTCOME_UNKNOWN"] * 2
    assert len(shop.ran) == 1


async def test_a_recorded_step_gives_the_stored_results_on_another_replica(harness, shop):
    shop.add("ping", "write", repeatable=True)
    h = await harness(shop.tools)
    session, calls = h.session(), response(("book", 1), ("ping", 1), ("ping", 1))
    first = await h.client.run(session, id="r").dispatch(calls, step="1")
    await h.client.run(session, id="r").call("cancel", step="2")

    again = await h.client.run(session, id="r").dispatch(calls, step="1")

    assert again.messages == first.messages
    assert all(result.replayed for result in again.results)
    assert [tool for tool, _ in shop.ran] == ["book", "ping", "ping", "cancel"]


async def test_a_repeatable_tool_runs_each_time_however_it_is_spelled(harness):
    shop = Shop().add("ping", "write", repeatable=True)
    run = (await harness(shop.tools)).run()
    for arguments in ('{"n":3}', '{"n": 3.0}', '"{\\"n\\":3}"', "", "{}", '{"n":null}'):
        assert not (await run.call("ping", arguments, step="s")).replayed
    assert not (await run.call("ping")).replayed
    assert len(set(shop.keys)) == 7


async def test_the_same_write_in_a_round_is_not_run_and_the_model_is_told(harness, shop):
    round_ = await (await harness(shop.tools)).run().dispatch(response(("book", 1), ("book", 1), ("book", 2)))

    first, second, _ = round_.results
    assert (second.value, second.effect, second.replayed) == (first.value, "applied", True)
    assert second.text == f"Not run again: this is the result of the same call, made earlier.\n{first.text}"
    assert shop.ran == [("book", 1), ("book", 2)]


async def test_the_same_write_as_in_the_latest_round_with_an_effect_is_not_run(harness, shop):
    shop.add("fail", "write", ToolError("NOT_FOUND"))
    run = (await harness(shop.tools)).run()
    results = [await run.call(tool) for tool in ("book", "look", "fail", "book", "book")]

    assert [result.replayed for result in results] == [False, False, False, True, True]


async def test_a_write_that_had_no_effect_may_be_tried_again(harness, shop):
    shop.add("flaky", "write", ToolError("RETRYABLE", effect="none"), "done")
    run = (await harness(shop.tools)).run()
    await run.dispatch(response(("book", 1), ("flaky", 1)))

    assert (await run.call("flaky", {"n": 1})).value == "done"


async def test_book_cancel_book_all_run_and_a_new_run_starts_afresh(harness, shop):
    h = await harness(shop.tools)
    run = h.run()
    for tool in ("book", "cancel", "book"):
        await run.call(tool)
    await h.client.run(run.session).call("book")

    assert [tool for tool, _ in shop.ran] == ["book", "cancel", "book", "book"]


async def test_a_stored_host_key_does_not_leak_into_the_next_round(harness, shop):
    run = (await harness(shop.tools)).run()
    await run.call("book", idempotency_key="k")
    await run.call("cancel")
    await run.call("book", idempotency_key="k")

    assert not (await run.call("book")).replayed


async def test_a_cached_read_lasts_for_its_time_in_its_run(harness, shop):
    shop.add("fresh", "read")
    h = await harness(shop.tools)
    run = h.run()
    replayed = [(await run.call(tool)).replayed for tool in ("look", "look", "fresh", "fresh")]
    assert replayed == [False, True, False, False]

    assert not (await h.client.run(run.session).call("look")).replayed
    assert not (
        await h.client.run(h.session(tenant="other", session_id=run.session.id), id=run.id).call("look")
    ).replayed
    h.clock.advance(31)
    assert not (await run.call("look")).replayed


async def test_a_cached_read_serves_only_the_roles_and_claims_that_it_was_made_for(harness, shop):
    h = await harness(shop.tools)

    async def cached(**who):
        return (await h.client.run(h.session(session_id="s", **who), id="r").call("look")).replayed

    assert not await cached(roles=["admin", "staff"])
    assert await cached(roles=["staff", "admin"])
    assert not await cached(roles=["staff"])
    assert not await cached(roles=["staff"], claims={"plan": "free"})


async def test_a_write_ends_the_runs_cache(harness, shop):
    run = (await harness(shop.tools)).run()
    results = [await run.call(tool) for tool in ("look", "book", "look", "look")]

    assert [result.replayed for result in results] == [False, False, False, True]


async def test_a_read_that_overlaps_a_write_is_not_cached(harness, shop):
    shop.add("slow", "write", shop.held)
    run = (await harness(shop.tools)).run()
    write = asyncio.create_task(run.call("slow"))
    await shop.started()
    during = [await run.call("look"), await run.call("look")]
    shop.go.set()
    await write

    assert [result.replayed for result in (*during, await run.call("look"))] == [False] * 3


async def test_a_failure_is_not_cached(harness):
    shop = Shop().add("look", "read", RuntimeError(), "seen", cache=30)
    run = (await harness(shop.tools)).run()

    assert [(await run.call("look")).code for _ in range(2)] == ["TOOL_FAILED", "OK"]


async def test_writes_on_a_resource_run_one_at_a_time_within_a_tenant(harness):
    inside, most = [], []

    async def step():
        inside.append(1)
        await asyncio.sleep(0.005)
        most.append(len(inside))
        inside.pop()

    shop = (
        Shop()
        .add("a", "write", step, resource=["x", "y:{n}"])
        .add("b", "write", step, resource=lambda _: (yield "x"))
    )
    shop.add("hold", "write", shop.held, resource="x")
    h = await harness(shop.tools)
    elsewhere = asyncio.create_task(h.run(tenant="other").call("hold"))
    await shop.started()

    results = await asyncio.gather(*(h.run().call("ab"[n % 2], {"n": n}) for n in range(20)))

    assert all(result.ok for result in results)
    assert most == [1] * 20
    shop.go.set()
    assert (await elsewhere).ok


async def test_a_write_that_never_gets_its_lock_has_no_effect(harness):
    shop = Shop()
    shop.add("hold", "write", shop.held, resource="x")
    h = await harness(shop.tools)
    await h.run().call("hold", wait=0)
    await shop.started()

    result = await h.run().call("hold", {"n": 1}, timeout=0.2)
    await until(lambda: events_of(h, result))
    shop.go.set()

    assert (events_of(h, result)[0]["code"], events_of(h, result)[0]["effect"]) == ("TIMEOUT", "none")
    assert (await redeliver(h, result))["code"] == "TIMEOUT"
    assert len(shop.ran) == 1


async def test_a_round_runs_reads_side_by_side_and_writes_alone(harness):
    log = []

    def step(name, wait_for=None):
        async def run():
            log.append(f"+{name}")
            await until(lambda: not wait_for or wait_for in log)
            await asyncio.sleep(0.01)
            log.append(f"-{name}")

        return run

    shop = Shop().add("a", "read", step("a", "+b")).add("b", "read", step("b", "-a"))
    shop.add("w", "write", step("w")).add("c", "read", step("c"))
    round_ = await (await harness(shop.tools)).run().dispatch(response(*((name, 0) for name in "abwc")))

    assert all(result.ok for result in round_.results)
    assert log == ["+a", "+b", "-a", "-b", "+w", "-w", "+c", "-c"]


async def test_a_write_refused_in_a_step_does_not_run_when_the_step_is_replayed(harness):
    answers = [False]
    shop = Shop().add("pay", "write", authorize=lambda ctx, args: answers.pop() if answers else True)
    h = await harness(shop.tools)
    session = h.session()

    for _ in range(2):
        run = h.client.run(session, id="r")
        assert [(await run.call("pay", step=step)).code for step in "12"] == ["FORBIDDEN", "OK"]
    assert len(shop.ran) == 1


@pytest.mark.parametrize("again", [{"idempotency_key": "k"}, {"step": "1"}])
async def test_a_refused_repeat_of_an_applied_write_still_says_applied(harness, again):
    shop = Shop()
    h = await harness(shop.add("pay", "write", "receipt", authorize=lambda ctx, args: not shop.ran).tools)
    session = h.session()
    await h.client.run(session, id="r").call("pay", **again)
    await h.client.operator(h.session(tenant="*", kind="operator")).disable("writes")

    result = await h.client.run(session, id="r").call("pay", **again)

    assert (result.code, result.effect, result.value) == ("OK", "applied", None)


async def test_another_runs_write_that_this_run_saw_applied_is_not_repeated(harness):
    found = []
    shop = Shop().add("pay", "write", RuntimeError(), reconcile=lambda ctx, args: found)
    h = await harness(shop.tools)
    assert (await h.run().call("pay")).effect == "unknown"  # an empty list is no finding
    found.append("row")
    run = h.run()

    assert [(await run.call("pay")).effect for _ in range(2)] == ["applied"] * 2
    assert len(shop.ran) == 1


async def test_each_attempt_gets_the_arguments_as_they_were_sent(harness):
    seen, tools = [], Toolbox()

    async def pay(ctx, args):
        seen.append(args.pop("n"))
        raise RuntimeError

    schema = {"properties": {"n": {"type": "integer"}, "m": {"type": "integer"}}}
    options = {"effect": "write", "roles": [], "idempotent": True, "reconcile": pay, "resource": "x:{m}"}
    tools.add("pay", description="", schema=schema, handler=pay, **options)
    await (await harness(tools)).run().call("pay", {"n": 5})

    assert seen == [5, 5, 5]


async def test_a_write_that_a_later_round_overtakes_runs_once(harness, shop):
    run = (await harness(shop.add("slow", "read", shop.held).tools)).run()
    _, queued = (await run.dispatch(response(("slow", 0), ("book", 1)), wait=0)).results
    await shop.started()
    assert not (await run.call("book", {"n": 1})).replayed
    shop.go.set()

    assert (await run.result(queued.call_id)).replayed
    assert shop.ran == [("slow", 0), ("book", 1)]


async def test_an_applied_step_outranks_the_same_write_being_unknown_elsewhere(harness):
    h = await harness(Shop().add("pay", "write", "paid", RuntimeError()).tools)
    run = h.run()
    await run.call("pay", step="s")
    assert (await h.run().call("pay")).effect == "unknown"

    assert (await h.client.run(run.session, id=run.id).call("pay", step="s")).value == "paid"


async def test_another_host_key_is_not_answered_by_a_write_that_it_only_waited_for(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held).tools)
    await h.run().call("pay", idempotency_key="k1", wait=0)
    await shop.started()
    waited = await h.run().call("pay", idempotency_key="k2", timeout=0.2)
    (event,) = await until(lambda: events_of(h, waited))
    shop.go.set()

    assert (event["code"], event["effect"]) == ("TIMEOUT", "none")
    assert not (await h.run().call("pay", idempotency_key="k2")).replayed


async def test_cancelling_a_replay_reaches_the_write_that_runs(harness):
    shop = Shop().add("pay", "write", forever)
    h = await harness(shop.tools)
    run = h.run()
    await run.call("pay", step="s", wait=0)
    await shop.started()
    replay = await h.client.run(run.session, id=run.id).call("pay", step="s", wait=0)

    assert (await run.cancel(replay.call_id)).reason == "write_stopped"


async def test_a_cancelled_write_does_not_run_when_its_step_is_replayed(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held, resource="x").tools)
    await h.run().call("pay", wait=0)
    await shop.started()
    run = h.run()
    waiting = await run.call("pay", {"n": 1}, step="s", wait=0)
    await run.cancel(waiting.call_id)
    shop.go.set()
    await until(lambda: events_of(h, waiting))

    assert (await h.client.run(run.session, id=run.id).call("pay", {"n": 1}, step="s")).code == "CANCELLED"


async def test_a_user_who_has_lost_the_role_still_learns_that_the_write_happened(harness):
    h = await harness(Shop().add("pay", "write", "receipt", roles=["r"]).tools)
    await h.run(roles=["r"]).call("pay", idempotency_key="k")

    again = await h.run().call("pay", idempotency_key="k")

    assert (again.effect, again.value) == ("applied", None)
    assert (await h.run().call("pay", {"n": "bad"})).code == "FORBIDDEN"


@pytest.mark.parametrize(("ending", "bookings"), [(ToolError("PRECONDITION_FAILED"), 1), (None, 2)])
async def test_a_repeat_waits_to_see_whether_the_write_since_has_an_effect(harness, ending, bookings):
    async def cancel():
        await shop.go.wait()
        if ending:
            raise ending

    shop = Shop()
    h = await harness(shop.add("book", "write").add("cancel", "write", cancel).tools)
    run = h.run()
    await run.call("book")
    await run.call("cancel", wait=0)
    await shop.started(2)
    again = await run.call("book", wait=0.3)
    assert (again.code, len(shop.ran)) == ("PENDING", 2)

    shop.go.set()
    assert (await run.result(again.call_id)).replayed == (bookings == 1)
    assert shop.ran.count(("book", 0)) == bookings


async def test_a_repeat_that_waits_keeps_its_round_when_a_later_write_overtakes_it(harness):
    shop = Shop()
    h = await harness(shop.add("book", "write", shop.held).add("note", "write").tools)
    run = h.run()
    await run.call("book", wait=0)
    await shop.started()
    again = await run.call("book", wait=0)
    await run.call("note")

    shop.go.set()
    assert (await run.result(again.call_id)).replayed
    assert shop.ran == [("book", 0), ("note", 0)]


async def test_a_write_that_the_hosts_key_answers_is_a_write_of_that_run(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held).add("look", "read", cache=300).tools)
    await h.run().call("pay", idempotency_key="first", wait=0)
    await shop.started()
    run = h.run(max_rounds=5)
    paying = await run.call("pay", idempotency_key="first", step="1", wait=0.1)
    before = await run.call("look")
    shop.go.set()

    assert (await run.result(paying.call_id)).replayed
    await until(lambda: events_of(h, paying))
    assert (await run.call("look")).value != before.value
    assert (await run.call("pay", idempotency_key="second", step="2")).replayed
    assert shop.ran.count(("pay", 0)) == 1


async def test_a_running_write_that_a_key_joins_comes_after_the_runs_own_writes(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held).add("note", "write").tools)
    await h.run().call("pay", idempotency_key="k", wait=0)
    await shop.started()
    h.clock.advance(1)
    run = h.run()
    await run.call("note")
    paying = await run.call("pay", idempotency_key="k", wait=0.1)
    shop.go.set()

    assert (await run.result(paying.call_id)).replayed
    await until(lambda: events_of(h, paying))
    assert (await run.call("pay")).replayed
    assert shop.ran == [("pay", 0), ("note", 0)]


@pytest.mark.parametrize("first", ["booked", ToolError("TIMEOUT")])
async def test_a_key_from_before_the_runs_own_write_changes_nothing_about_its_repeats(harness, first):
    shop = Shop().add("book", "write", first, "booked").add("cancel", "write")
    h = await harness(shop.tools)
    await h.run().call("book", idempotency_key="old")
    h.clock.advance(1)
    run = h.run()
    await run.call("cancel")

    assert (await run.call("book", idempotency_key="old")).replayed
    assert (await run.call("cancel")).replayed
    await run.call("book", idempotency_key="new")
    assert [tool for tool, _ in shop.ran] == ["book", "cancel", *["book"] * (first == "booked")]


async def test_a_step_that_failed_and_then_succeeded_elsewhere_is_not_repeated(harness):
    shop = Shop().add("pay", "write", ToolError("PRECONDITION_FAILED"), "paid")
    h = await harness(shop.tools)
    run = h.run()
    await run.call("pay", idempotency_key="k", step="1")
    await h.run().call("pay", idempotency_key="k")

    assert (await run.call("pay", idempotency_key="k", step="1")).value == "paid"
    assert (await run.call("pay", idempotency_key="other", step="2")).replayed
    assert len(shop.ran) == 2


async def test_keys_of_other_runs_open_no_round_beyond_the_budget(harness, shop):
    h = await harness(shop.tools)
    run, codes = h.run(max_rounds=1), []
    for step in "12":
        await h.run().call("book", {"n": int(step)}, idempotency_key=step)
        codes.append((await run.call("book", {"n": int(step)}, idempotency_key=step, step=step)).code)
        codes.append((await run.call("cancel", {"n": int(step)}, step=step)).code)

    assert codes == ["OK", "OK", "OK", "BUDGET_EXCEEDED"]


async def test_a_step_is_known_by_its_providers_name_while_its_tool_is_not_listed(harness):
    h = await harness(Shop().add("shop.book", "write").tools)
    run, name = h.run(), portable_name("shop.book")
    await run.call(name, step="1")
    await h.client.operator(h.session(tenant="*", kind="operator")).disable("writes")
    async with Client(
        "harness", bus=h.bus, clock=h.clock, fleet=run.session._claims.aud, kafka="memory"
    ) as other:
        again = await other.run(run.session, id=run.id).call(name, step="1")

    assert (again.effect, again.replayed) == ("applied", True)
