"""The faults that one executor shows. test_fleet.py and the chaos suite have the rest."""

import asyncio
import gc
import math
import weakref

import pytest
import redis

from tests.executor.shop import Shop, events_of, forever, redeliver, resend, response
from tests.executor.wire import call_record, publish
from tests.fleet import until
from toolbus import ToolError


class OrderError(Exception):
    pass


class LateOrderError(OrderError):
    pass


def seen(result):
    return result.code, result.effect


def operator(h, tenant="*"):
    return h.client.operator(h.session(tenant=tenant, user="op", kind="operator"))


async def test_an_old_read_runs_nothing(harness):
    shop = Shop().add("look", "read")
    h = await harness(shop.tools)
    result = await h.run().call("look")
    h.clock.advance(300)

    assert (await redeliver(h, result))["code"] == "TIMEOUT"
    assert len(shop.ran) == 1


async def test_a_late_writes_stored_outcome_outranks_the_gate_until_it_is_forgotten(harness):
    shop = Shop().add("pay", "write")
    h = await harness(shop.tools)
    result = await h.run().call("pay")

    h.clock.advance(20 * 3600)
    late = await redeliver(h, result)
    h.clock.advance(20 * 3600)
    forgotten = await redeliver(h, result)

    assert (late["code"], late["effect"]) == ("OK", "applied")
    assert (forgotten["code"], forgotten["effect"]) == ("OUTCOME_UNKNOWN", "unknown")
    assert len(shop.ran) == 1
    assert await operator(h).unknown() == []


async def test_a_refused_write_stays_refused_when_the_rule_changes(harness):
    answers = [False, True]
    shop = Shop().add("pay", "write", authorize=lambda ctx, args: answers.pop(0))
    h = await harness(shop.tools)
    result = await h.run().call("pay")

    assert (await redeliver(h, result))["code"] == result.code == "FORBIDDEN"
    assert shop.ran == []


@pytest.mark.parametrize(("step", "code"), [(forever, "TIMEOUT"), (ToolError("RETRYABLE"), "RETRYABLE")])
async def test_a_read_is_tried_once_more(harness, step, code):
    shop = Shop().add("never", "read", step, timeout=0.05).add("second", "read", step, "ok", timeout=0.05)
    run = (await harness(shop.tools)).run()

    assert seen(await run.call("never")) == (code, "none")
    assert (await run.call("second")).value == "ok"
    assert [tool for tool, _ in shop.ran] == ["never", "never", "second", "second"]


async def test_a_timeout_that_is_far_off_at_the_start_strikes_too(harness):
    h = await harness(Shop().add("pay", "write", forever, timeout=1.2).tools)
    result = await h.run().call("pay")

    assert (result.code, result.reason) == ("OUTCOME_UNKNOWN", "write_timeout")


async def test_a_read_is_not_tried_again_past_the_calls_deadline(harness):
    shop = Shop().add("look", "read", forever)
    run = (await harness(shop.tools)).run()

    assert (await run.call("look", timeout=1)).code == "TIMEOUT"
    assert len(shop.ran) <= 1


@pytest.mark.parametrize(
    ("error", "code", "effect"),
    [
        (ToolError("NOT_FOUND", "No such order."), "NOT_FOUND", "none"),
        (LateOrderError("Too late."), "PRECONDITION_FAILED", "none"),
        (ToolError("RETRYABLE", effect="none"), "RETRYABLE", "none"),
        (ToolError("TOOL_FAILED", effect="applied"), "TOOL_FAILED", "applied"),
        (ToolError("RETRYABLE"), "OUTCOME_UNKNOWN", "unknown"),
        (ToolError("TIMEOUT"), "OUTCOME_UNKNOWN", "unknown"),
        (ToolError("TOOL_FAILED"), "OUTCOME_UNKNOWN", "unknown"),
        (ConnectionError("db.internal refused"), "OUTCOME_UNKNOWN", "unknown"),
        (KeyError("db.internal"), "OUTCOME_UNKNOWN", "unknown"),
        (SystemExit(1), "OUTCOME_UNKNOWN", "unknown"),
        (asyncio.CancelledError(), "OUTCOME_UNKNOWN", "unknown"),
        (StopIteration(), "OUTCOME_UNKNOWN", "unknown"),
    ],
)
async def test_what_a_writes_error_means(harness, error, code, effect):
    shop = Shop(errors={OrderError: "PRECONDITION_FAILED", ConnectionError: "RETRYABLE"})
    run = (await harness(shop.add("a", "write", error).add_plain("b", "write", error).tools)).run()

    for tool in "ab":
        result = await run.call(tool)
        assert seen(result) == (code, effect)
        assert "db.internal" not in result.text
    assert len(shop.ran) == 2


@pytest.mark.parametrize("error", [RuntimeError("x" * 2_000_000), ToolError("NOT_FOUND", "x" * 2_000_000)])
async def test_a_huge_error_gives_a_small_result(harness, error):
    result = await (await harness(Shop().add("look", "read", error).tools)).run().call("look")

    assert result.code == getattr(error, "code", "TOOL_FAILED")
    assert len(result.text) < 700


@pytest.mark.parametrize("first", [forever, RuntimeError()])
async def test_an_idempotent_write_runs_again_with_the_same_key(harness, first):
    shop = Shop().add("pay", "write", first, "paid", idempotent=True, timeout=0.1)

    assert seen(await (await harness(shop.tools)).run().call("pay")) == ("OK", "applied")
    assert shop.keys == [shop.keys[0]] * 2


async def test_a_later_error_never_makes_an_unknown_none(harness):
    shop = Shop().add("pay", "write", RuntimeError(), ToolError("PRECONDITION_FAILED"), idempotent=True)

    assert seen(await (await harness(shop.tools)).run().call("pay")) == ("OUTCOME_UNKNOWN", "unknown")


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ({"paid": True}, ("OK", "applied")),
        (None, ("OUTCOME_UNKNOWN", "unknown")),
        (ToolError("NOT_FOUND"), None),
    ],
)
async def test_reconcile_can_only_find_a_write_applied(harness, found, expected):
    async def reconcile(ctx, args):
        if isinstance(found, Exception):
            raise found
        return found

    shop = Shop().add("pay", "write", forever, timeout=0.5, reconcile=reconcile)

    assert seen(await (await harness(shop.tools)).run().call("pay")) == (
        expected or ("OUTCOME_UNKNOWN", "unknown")
    )
    assert len(shop.ran) == 1


@pytest.mark.parametrize("how", ["result", "repeat"])
async def test_reconcile_is_asked_again_under_the_first_calls_key(harness, how):
    backend = {}
    shop = Shop().add(
        "pay", "write", RuntimeError(), reconcile=lambda ctx, args: backend.get(ctx.idempotency_key)
    )
    h = await harness(shop.tools)
    run = h.run()
    unknown = await run.call("pay")
    backend[shop.keys[0]] = "paid"

    later = await (run.result(unknown.call_id) if how == "result" else h.run().call("pay"))

    assert (later.value, later.effect) == ("paid", "applied")
    assert [event["effect"] for event in events_of(h, unknown)] == ["unknown", "applied"]
    assert len(shop.ran) == 1
    assert await operator(h).unknown() == []


async def test_an_overdue_write_keeps_its_lock_and_its_late_outcome_settles_it(harness):
    shop = Shop()
    shop.add_plain("pay", "write", shop.held_plain, "next", timeout=0.1, resource="x")
    h = await harness(shop.tools, lease_seconds=2)
    run = h.run()
    unknown = await run.call("pay")
    assert seen(unknown) == ("OUTCOME_UNKNOWN", "unknown")
    refused = await operator(h).settle(unknown.call_id, effect="none")
    assert refused.code == "PRECONDITION_FAILED"
    assert [(e["decision"], e["reason"]) for e in events_of(h, refused)] == [("deny", "handler_running")]

    waiting = await run.call("pay", {"n": 1}, wait=2.5)  # longer than the lease
    assert (waiting.code, len(shop.ran)) == ("PENDING", 1)
    shop.go_plain.set()

    await run.result(waiting.call_id)
    assert shop.ran == [("pay", 0), ("pay", 1)]
    assert (await run.result(unknown.call_id)).value == "released"
    assert [event["effect"] for event in events_of(h, unknown)] == ["unknown", "applied"]


async def test_a_read_that_ignores_cancellation_is_answered_all_the_same(harness):
    shop = Shop()

    async def stubborn():
        try:
            await forever()
        finally:
            await shop.held()

    h = await harness(shop.add("look", "read", stubborn, timeout=0.05).tools)
    result = await h.run().call("look")
    shop.go.set()

    assert (result.code, result.reason) == ("TIMEOUT", "timeout")
    assert (await redeliver(h, result))["code"] == "TIMEOUT"
    assert len(shop.ran) == 1


@pytest.mark.parametrize(("effect", "code", "runs"), [("applied", "OK", 1), ("none", "RETRYABLE", 2)])
async def test_an_operator_settles_an_unknown(harness, effect, code, runs):
    shop = Shop().add("pay", "write", RuntimeError(), "paid")
    h = await harness(shop.tools)
    run = h.run()
    unknown = await run.call("pay", {"n": 5})

    assert await operator(h, "other").unknown() == []
    assert (await operator(h, "other").settle(unknown.call_id, effect=effect)).code == "NOT_FOUND"
    assert (await h.client.operator(run.session).settle(unknown.call_id, effect=effect)).code == "FORBIDDEN"
    (listed,) = await operator(h, "acme").unknown()
    assert (listed["arguments"], listed["idempotency_key"]) == ({"n": 5}, shop.keys[0])
    assert (await operator(h).settle(listed["id"], effect=effect, reason="checked")).ok

    assert seen(await run.result(unknown.call_id)) == (code, effect)
    assert (await operator(h).settle(listed["id"], effect="applied")).code == "NOT_FOUND"
    settled = events_of(h, unknown)[-1]
    assert (settled["tenant"], settled["user"], settled["approver"], settled["effect"]) == (
        "acme",
        "u1",
        "",
        effect,
    )
    await run.call("pay", {"n": 5})
    assert len(shop.ran) == runs


async def test_many_unknowns_are_listed_whole(harness):
    h = await harness(Shop().add("pay", "write", ToolError("TIMEOUT")).tools)
    await asyncio.gather(*(h.run().call("pay", {"n": n}) for n in range(210)))

    assert sorted(item["arguments"]["n"] for item in await operator(h).unknown()) == list(range(210))


@pytest.mark.parametrize(("value", "code"), [("x" * 9000, "RESULT_TOO_LARGE"), (object(), "TOOL_FAILED")])
async def test_a_write_whose_result_cannot_be_shown_is_applied(harness, value, code):
    shop = Shop().add("pay", "write", value)
    run = (await harness(shop.tools)).run()
    result = await run.call("pay")

    assert seen(result) == (code, "applied")
    assert "do not repeat" in result.text
    assert (await run.call("pay")).replayed


@pytest.mark.parametrize(
    ("effect", "pending", "final"), [("read", "none", "none"), ("write", "unknown", "applied")]
)
async def test_a_long_call_is_pending_and_fetched_later(harness, effect, pending, final):
    shop = Shop()
    h = await harness(shop.add("slow", effect, shop.held).tools)
    run = h.run()
    await run.tools("openai")
    result = await run.call("slow", wait=0.01)
    assert seen(result) == ("PENDING", pending)
    await shop.started()
    assert (await run.result(result.call_id, wait=0)).code == "PENDING"
    shop.go.set()
    assert (await run.result(result.call_id)).value == "released"

    h.clock.advance(3600)
    later = await h.client.run(h.session(session_id=run.session.id)).result(result.call_id)
    assert (later.value, later.effect, later.call_id) == ("released", final, result.call_id)
    assert (await h.run().result(result.call_id)).value is None


@pytest.mark.parametrize(
    ("effect", "expected"), [("read", ("CANCELLED", "none")), ("write", ("OUTCOME_UNKNOWN", "unknown"))]
)
async def test_cancelling_a_running_call(harness, effect, expected):
    shop = Shop().add("slow", effect, forever, **{"idempotent": True} if effect == "write" else {})
    run = (await harness(shop.tools)).run()
    result = await run.call("slow", wait=0)
    await shop.started()

    assert seen(await run.cancel(result.call_id)) == expected
    assert len(shop.ran) == 1


async def test_cancelling_bars_a_call_that_has_not_started_and_spares_one_that_has_ended(harness):
    shop = Shop()
    run = (await harness(shop.add("slow", "write", shop.held).tools)).run()
    first, second = (await run.dispatch(response(("slow", 1), ("slow", 2)), wait=0.01)).results

    assert seen(await run.cancel(second.call_id)) == ("CANCELLED", "none")
    shop.go.set()
    await run.result(first.call_id)
    assert seen(await run.cancel(first.call_id)) == ("OK", "applied")
    assert (await run.call("slow", {"n": 3}, step="later")).ok
    assert shop.ran == [("slow", 1), ("slow", 3)]


async def test_silence_is_a_timeout_for_a_read_and_unknown_for_a_write_until_it_is_barred(
    harness, monkeypatch
):
    shop = Shop().add("look", "read").add("pay", "write")
    h = await harness(shop.tools)
    run, lost = h.run(), []
    await run.tools("openai")
    with monkeypatch.context() as patch:
        patch.setattr(h.bus, "send", lambda *record: lost.append(record))
        read, write = await asyncio.gather(run.call("look", timeout=0.05), run.call("pay", timeout=0.05))

    assert (seen(read), seen(write)) == (("TIMEOUT", "none"), ("OUTCOME_UNKNOWN", "unknown"))
    assert seen(await run.result(write.call_id)) == ("TIMEOUT", "none")
    h.bus.send(*lost[1])
    assert (await until(lambda: events_of(h, write)))[0]["reason"] == "unseen"
    assert shop.ran == []


async def test_a_question_that_is_refused_says_nothing_about_the_effect(harness):
    h = await harness(Shop().add("pay", "write").tools)
    run = h.run(ttl=60)
    paid = await run.call("pay")
    h.clock.advance(62)

    assert seen(await run.result(paid.call_id)) == ("UNAUTHENTICATED", "unknown")
    resumed = await run.resume(paid.call_id)
    assert (resumed.effect, resumed.value) == ("applied", None)


async def test_a_duplicate_in_flight_waits_for_the_stored_outcome(harness):
    shop = Shop()
    h = await harness(shop.add("slow", "write", shop.held).tools, lease_seconds=2)
    result = await h.run().call("slow", wait=0)
    await shop.started()
    duplicate = asyncio.create_task(redeliver(h, result))
    await asyncio.sleep(2.5)  # longer than the lease
    assert not duplicate.done()
    shop.go.set()

    await until(lambda: len(events_of(h, result)) == 2)
    assert {event["effect"] for event in events_of(h, result)} == {(await duplicate)["effect"]} == {"applied"}
    assert len(shop.ran) == 1


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_stored_value_goes_only_to_a_caller_who_is_authorized_now(harness, effect):
    allowed = [True]
    shop = Shop().add(
        "t", effect, "secret", roles=["r"], authorize=lambda ctx, args: allowed[0] and args.n == 7
    )
    h = await harness(shop.tools)
    run = h.run(roles=["r"])
    first = await run.call("t", {"n": 7})
    assert (await run.result(first.call_id)).value == "secret"

    demoted = await h.client.run(h.session(session_id=run.session.id)).result(first.call_id)
    allowed[0] = False
    for result in (demoted, await run.result(first.call_id)):
        assert seen(result) == (("FORBIDDEN", "none") if effect == "read" else ("OK", "applied"))
        assert "secret" not in result.text


async def test_a_call_whose_executor_died_is_taken_over_although_its_repeat_waits_first(fleet):
    shop = Shop().add("pay", "write", forever, timeout=3600)
    worker = await fleet.worker(shop.tools, lease_seconds=2, drain_seconds=0)
    run = (await fleet.client()).run(fleet.session())
    first = await run.call("pay", idempotency_key="k", wait=0, timeout=3600)
    await shop.started()
    (execution,) = worker.pipeline.running.values()
    repeat = asyncio.create_task(run.call("pay", idempotency_key="k", timeout=3600))
    await until(lambda: worker.pipeline.waits.anyone())

    execution.call.renewed = math.inf  # its lease is never renewed again
    await resend(fleet, first.call_id)
    await until(repeat.done)
    assert (seen(repeat.result()), len(shop.ran)) == (("OUTCOME_UNKNOWN", "unknown"), 1)


async def test_a_write_that_redis_forgets_while_it_runs_gets_its_record_and_host_key_back(
    fleet, redis_server
):
    shop = Shop()
    await fleet.worker(shop.add("pay", "write", shop.held).tools)
    run = (await fleet.client()).run(fleet.session())
    first = asyncio.create_task(run.call("pay", idempotency_key="k"))
    await shop.started()

    with redis.Redis.from_url(redis_server.url) as server:
        server.delete(*server.keys(f"{fleet.name}:*"))
        shop.go.set()
        assert (await first).effect == "applied"
        await until(lambda: server.keys(f"{fleet.name}:*:epoch"))

    again = await run.call("pay", idempotency_key="k")
    assert (again.value, again.replayed, len(shop.ran)) == ("released", True, 1)


async def test_a_forgotten_write_that_is_settled_as_applied_answers_for_its_step(fleet, redis_server):
    shop = Shop().add("pay", "write")
    await fleet.worker(shop.tools)
    client = await fleet.client()
    run = client.run(fleet.session())
    first = await run.call("pay", step="1")
    with redis.Redis.from_url(redis_server.url) as server:
        server.delete(*server.keys(f"{fleet.name}:*"))

    await resend(fleet, first.call_id)
    await until(lambda: fleet.audit(call_id=first.call_id, effect="unknown"))
    assert (await client.operator(fleet.session(kind="operator")).settle(first.call_id, effect="applied")).ok

    again = await client.run(run.session, id=run.id).call("pay", step="1")
    assert (again.effect, again.replayed, len(shop.ran)) == ("applied", True, 1)


async def test_a_host_key_that_redis_kept_answers_a_retry_from_before_a_restart(fleet, redis_server):
    shop = Shop().add("pay", "write")
    await fleet.worker(shop.tools)
    run = (await fleet.client()).run(fleet.session())
    await run.call("pay", idempotency_key="k")
    call_id, retry = call_record(run.session, "pay", idempotency_key="k", host_key=True)
    await asyncio.sleep(0.01)
    with redis.Redis.from_url(redis_server.url) as server:
        server.delete(*server.keys(f"{fleet.name}:*:epoch"))

    await publish(fleet, retry)

    (event,) = await until(lambda: fleet.audit(call_id=call_id))
    assert (event["effect"], event["replayed"], len(shop.ran)) == ("applied", True, 1)


async def test_another_session_learns_nothing_of_a_call_and_is_not_told_none(harness):
    h = await harness(Shop().add("pay", "write").tools)
    paid, other = await h.run().call("pay"), h.run()

    for ask in (other.result, other.cancel, other.resume):
        assert seen(await ask(paid.call_id)) == ("NOT_FOUND", "unknown")


async def test_a_handler_that_cancels_its_own_task_is_answered(harness):
    async def cancel_self():
        asyncio.current_task().cancel()
        return "done"

    h = await harness(Shop().add("pay", "write", cancel_self).tools)

    assert seen(await h.run().call("pay")) == ("OK", "applied")


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, GeneratorExit])
async def test_no_error_in_the_gate_stops_the_executor(harness, error):
    def resource(args):
        raise error

    h = await harness(Shop().add("pay", "write", resource=resource).add("look", "read").tools)
    assert seen(await h.run().call("pay")) == ("TOOL_FAILED", "none")
    assert (await h.run().call("look")).ok


async def test_a_slow_reply_about_an_overdue_write_does_not_follow_its_late_outcome(fleet):
    shop = Shop()
    worker = await fleet.worker(shop.add_plain("pay", "write", shop.held_plain, timeout=0.1).tools)
    pipeline, finish = worker.pipeline, worker.pipeline.ledger.finish

    async def crossing(call, outcome, encoded, overdue=False, **more):
        reply = await finish(call, outcome, encoded, overdue, **more)
        if overdue:
            shop.go_plain.set()
            await until(lambda: call.answered)
        return reply

    pipeline.ledger.finish = crossing
    assert (await (await fleet.client()).run(fleet.session()).call("pay")).effect == "applied"
    await worker.drained()
    assert [event["effect"] for event in await fleet.audit(tool="pay")] == ["applied"]


async def test_an_executor_that_can_no_longer_renew_leases_stops_taking_calls(fleet, monkeypatch):
    worker = await fleet.worker(Shop().add("pay", "write").tools, serving=False)
    monkeypatch.setattr(worker.pipeline.seats, "forget_idle", lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        await worker.serve()


@pytest.mark.parametrize("where", ["handler", "authorize"])
async def test_an_error_in_a_thread_does_not_keep_its_locals_for_the_collector(harness, where):
    held = []

    def fail(*_):
        rows = set()
        held.append(weakref.ref(rows))
        try:
            raise KeyError
        except KeyError:
            raise ToolError("NOT_FOUND") from None

    options = {"authorize": fail} if where == "authorize" else {}
    h = await harness(Shop().add_plain("look", "read", fail, **options).tools)
    gc.disable()
    try:
        assert (await h.run().call("look")).code == "NOT_FOUND"
        await until(lambda: held[0]() is None, 20)
    finally:
        gc.enable()
