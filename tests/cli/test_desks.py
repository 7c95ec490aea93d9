import asyncio
import json

from redis import Redis

from tests.executor.shop import Shop
from tests.fleet import until
from toolbus import Approval

BOSS = ("--user", "boss", "--role", "boss")
TEXT = "to \x1b[8m\u202eevil\u00a0" + "x" * 100 + " and all the rest"


async def test_an_approver_sees_the_exact_arguments_and_the_call_then_runs(shop):
    call = ("call", "pay", json.dumps({"text": TEXT}), "--json")
    asked = (await shop(*call)).json
    assert asked["code"] == "APPROVAL_REQUIRED"
    assert "Nothing waits for" in (await shop("approvals", "list", "--user", "boss")).out

    listed = await shop("approvals", "list", *BOSS)
    assert asked["approval_id"] in listed.out
    assert "approvals show" in listed.err
    shown = await shop("approvals", "show", asked["approval_id"], *BOSS)
    fields = dict(line.partition("  ")[::2] for line in shown.out.splitlines())
    assert json.loads(fields["arguments"]) == {"text": TEXT}
    assert (listed.out + shown.out).replace("\n", "").isprintable()

    assert (await shop("approvals", "approve", asked["approval_id"], "--role", "boss")).code == 1  # their own
    assert (await shop("approvals", "approve", asked["approval_id"], *BOSS)).code == 0
    late = await shop("approvals", "deny", asked["approval_id"], *BOSS)
    assert (late.code, "already approved by boss" in late.err) == (1, True)
    assert (await shop(*call, "--session-id", asked["session"])).json["value"] == {"paid": TEXT}


async def test_an_approved_repeatable_call_runs_in_its_own_run(fleet, shell):
    await fleet.worker(Shop().add("tip", "write", "paid", approval=Approval(roles=[]), repeatable=True).tools)
    shell.env = fleet.env | {"TOOLBUS_TENANT": "acme"}
    asked = (await shell("call", "tip", "--json")).json
    assert (await shell("approvals", "approve", asked["approval_id"], *BOSS)).code == 0
    again = await shell("call", "tip", "--session-id", asked["session"], "--run-id", asked["run"])
    assert again.json == "paid"


async def test_a_denial_reaches_the_agent_with_its_reason(shop, fleet):
    run = (await fleet.client()).run(fleet.session())
    asked = await run.call("pay")
    assert (await shop("approvals", "show", asked.approval_id, *BOSS, "--tenant", "other")).code == 1
    assert (await shop("approvals", "deny", asked.approval_id, "--reason", "Too much.", *BOSS)).code == 0
    assert "Too much." in (await run.resume(asked.call_id)).text


async def test_the_list_names_a_request_that_a_failover_may_have_hidden(shop, fleet, redis_server):
    asked = (await shop("call", "pay", "--json")).json
    assert "may have run" not in (await shop("approvals", "list", *BOSS)).err
    with Redis.from_url(redis_server.url) as server:
        [key] = server.keys(f"{fleet.name}:*:epoch")
        server.set(key, json.dumps(json.loads(server.get(key)) | {"rolled_back": 2**43}), keepttl=True)
    assert f"Look in the backend: {asked['approval_id']}" in (await shop("approvals", "list", *BOSS)).err


async def test_a_call_can_wait_for_its_approver(shop, fleet):
    desk = (await fleet.client()).approvals(fleet.session(user="boss", roles=["boss"], kind="approver"))
    waiting = asyncio.create_task(shop("call", "pay", "--wait", "60"))
    [request] = await until(desk.list)
    await desk.decide(request.id, approve=True)
    assert (await waiting).json == {"paid": ""}


async def test_unknown_outcomes_are_listed_by_tenant_and_settled(shop, fleet):
    call = (await shop("call", "book", '{"text": "break"}', "--json")).json
    [write] = (await shop("unknown", "list", "--json")).json
    assert (write["call_id"], write["arguments"]) == (call["call_id"], {"text": "break"})
    assert write["id"] in (await shop("unknown", "list", "--tenant", "acme")).out
    assert (await shop("unknown", "list", "--tenant", "other", "--json")).json == []
    assert (await shop("unknown", "settle", write["id"], "none", "--tenant", "other")).code == 1

    settled = await shop("unknown", "settle", call["call_id"], "applied", "--user", "olga", "--json")
    assert (settled.code, settled.json["value"]["effect"]) == (0, "applied")
    assert (await shop("unknown", "list")).out == "No outcome is unknown.\n"
    await until(lambda: fleet.audit(call_id=call["call_id"], effect="applied"))
    await until(lambda: fleet.audit(subject=call["call_id"], tool="toolbus.unknown.settle", user="olga"))


async def test_each_switch_stops_calls_until_it_is_undone(shop):
    for off, on, what, reason in [
        ("disable", "enable", ["tool", "book"], "tool_disabled"),
        ("disable", "enable", ["service", "shell"], "service_disabled"),
        ("disable", "enable", ["writes"], "writes_disabled"),
        ("revoke", "restore", ["user", "ann", "--of", "acme"], "user_revoked"),
        ("revoke", "restore", ["session", "s1", "--tenant", "acme"], "session_revoked"),
    ]:
        call = ("call", "book", "--user", "ann", "--session-id", "s1", "--json")
        assert (await shop("switches", off, *what, "--reason", "a\x1bdrill")).code == 0
        assert (await shop(*call)).json["reason"] == reason
        assert "a\\x1bdrill" in (await shop("switches", "list")).out
        assert (await shop("switches", on, *what)).code == 0
    assert (await shop(*call)).code == 0
    assert (await shop("switches", "list", "--json")).json == []


async def test_a_switch_that_would_do_nothing_is_refused(shop):
    for arguments, code, cause in [
        (["disable", "tool", "bok"], 1, "No executor has a tool"),
        (["enable", "tool", "bok"], 1, "There is no switch for tool bok"),
        (["disable", "writes", "--tenant", "acme"], 1, "FORBIDDEN"),
        (["disable", "tool"], 2, "Name the tool"),
        (["revoke", "user", "ann"], 2, "--of TENANT"),
    ]:
        ran = await shop("switches", *arguments)
        assert (ran.code, cause in ran.err) == (code, True), ran
