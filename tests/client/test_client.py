"""Sessions, runs and what the client sends."""

import asyncio
import copy
import math
import pickle
import subprocess
import sys
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, PlainSerializer, RootModel, SecretStr

from tests.executor.shop import Shop, response
from tests.fleet import until
from toolbus import Client, Issuer, Refused, Result, Session, SettingsError, Toolbox
from toolbus.client import catalogs
from toolbus.client.catalogs import Catalogs
from toolbus.client.encoding import encode_arguments
from toolbus.providers import portable_name
from toolbus.testing.clock import Clock, ClockedStore
from toolbus_schemas import keygen
from toolbus_schemas.events import Outcome
from toolbus_schemas.keys import Keys


@pytest.fixture
async def h(harness):
    return await harness(Shop().add("look", "read").add("pay", "write").tools)


async def test_a_session_travels_as_text_and_is_otherwise_hidden(h):
    session = h.session(session_id="s1")
    text = session.dumps()

    assert (await h.client.run(Session.loads(f"\ufeff{text}\r\n")).call("look")).ok
    assert repr(session) == "Session(id='s1', tenant='acme', user='u1', service='harness')"
    assert copy.deepcopy(session) is session
    with pytest.raises(TypeError, match="secret"):
        pickle.dumps(session)
    for broken in ("", text[:150], text.split(".", 2)[2], text.replace("tbs1", "tbs2")):
        with pytest.raises(ValueError, match="not a whole session") as raised:
            Session.loads(broken)
        assert text[5:40] not in str(raised.value)


@pytest.mark.parametrize(
    "wrong",
    [
        {"roles": "admin"},
        {"tenant": ""},
        {"ttl": 0},
        {"ttl": 10**6},
        {"kind": "root"},
        {"max_calls": -1},
        {"user": 17},
        {"session_id": ""},
        {"claims": {"a": object()}},
    ],
)
async def test_the_issuer_refuses_a_wrong_claim(h, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        h.session(**wrong)


@pytest.mark.parametrize("plain", [False, True])
async def test_refresh_renews_the_envelope_once_when_it_nears_its_end(h, plain):
    renewals = []

    def renew():
        renewals.append(1)
        return h.session(session_id="s")

    async def renew_async():
        return renew()

    run = h.client.run(h.session(session_id="s"), refresh=renew if plain else renew_async)
    assert (await run.call("pay")).ok
    assert renewals == []
    h.clock.advance(2000)

    assert all(result.ok for result in await asyncio.gather(*(run.call("look") for _ in range(3))))
    assert (await run.call("pay")).replayed
    assert renewals == [1]


async def test_refresh_must_renew_the_same_session(h):
    run = h.client.run(h.session(), refresh=h.session)
    h.clock.advance(2000)

    with pytest.raises(ValueError, match="session_id="):
        await run.call("look")


async def test_refresh_must_return_a_session(h):
    run = h.client.run(h.session(), refresh=lambda: h.session().dumps())
    h.clock.advance(2000)

    with pytest.raises(TypeError, match=r"Session\.loads"):
        await run.call("look")


async def test_another_event_loop_is_refused_before_anything_is_sent(h):
    run = h.run()
    await run.catalog()
    for call in (run.call("pay"), run.call("pay", step="1"), run.call_all([("pay", {})], step="2")):
        with pytest.raises(RuntimeError, match="event loop that opened it"):
            await asyncio.to_thread(asyncio.run, call)

    assert not (await run.call("pay", step="1")).replayed


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"n": value}
    return value


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"n": float("nan")}, "NaN"),
        ({"n": "\ud800"}, "surrogate"),
        ('{"n": "\ud800"}', "surrogate"),
        ({"n": "x" * 5_000_000}, "256"),
        ("x" * 5_000_000, "256"),
        (nested(300), "deeper"),
        (nested(5000), "deeper"),
        ([1], "object"),
    ],
    ids=range(8),
)
async def test_whatever_a_model_writes_is_refused_by_the_executor_and_audited(h, arguments, cause):
    result = await h.run().call("pay", arguments, step="1")

    assert (result.code, h.audit[0]["code"]) == ("INVALID_ARGS", "INVALID_ARGS")
    assert cause in result.text


@pytest.mark.parametrize("name", ["", "x" * 2_000_000, "a\nb\x1b[2J", "\ud800"], ids=range(4))
async def test_any_tool_name_gets_a_result(h, name):
    assert (await h.run().call(name)).code == "TOOL_NOT_ALLOWED"
    assert len(h.audit[0]["tool"]) <= 256


async def test_a_programmers_mistake_raises(h):
    run = h.run()
    for options in ({"step": ""}, {"idempotency_key": "k" * 300}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            await run.call("pay", **options)
    with pytest.raises(ValueError, match="call_id"):
        await run.result("toolu_01")
    with pytest.raises(ValueError, match="service"):
        h.client.run(h.issuer.issue(tenant="t", user="u", roles=[], service="other"))
    with pytest.raises(RuntimeError, match="async with"):
        Client("harness", kafka="localhost:1").run(run.session)
    with pytest.raises(SettingsError, match="TOOLBUS_SERVICE"):
        Client(kafka="localhost:1")
    assert h.audit == []


async def test_an_expired_session_does_not_spoil_the_catalog_for_another(h):
    old = h.run(ttl=1)
    h.clock.advance(5)

    refused, listed = await asyncio.gather(old.catalog(), h.run().catalog(), return_exceptions=True)

    assert isinstance(refused, Refused)
    assert [tool.name for tool in listed] == ["look", "pay"]


async def test_a_catalog_larger_than_a_kafka_record_arrives_whole(fleet):
    tools = Toolbox()
    for number in range(500):
        tools.add(
            f"t{number}", description="é" * 1500, schema={}, handler=lambda c, a: 1, effect="read", roles=[]
        )
    await fleet.worker(tools)

    catalog = await (await fleet.client()).run(fleet.session()).catalog()

    assert [tool.name for tool in catalog] == list(tools.tools)


async def test_the_default_deadline_follows_the_tools_timeout(harness):
    tools = Toolbox()
    tools.add(
        "slow",
        description="",
        schema={},
        handler=lambda c, a: c.remaining,
        effect="write",
        roles=[],
        timeout=900,
    )

    assert (await (await harness(tools)).run().call("slow")).value > 800


async def test_cancelling_a_dispatch_sends_none_of_the_calls_that_were_waiting(harness):
    shop = Shop()
    h = await harness(shop.add("pay", "write", shop.held).tools)
    run = h.run()
    dispatching = asyncio.create_task(run.dispatch(response(("pay", 1), ("pay", 2)), step="s"))
    await shop.started()

    dispatching.cancel()
    await asyncio.wait([dispatching])
    shop.go.set()

    assert (await run.call("pay", {"n": 3}, step="s")).ok
    assert shop.ran == [("pay", 1), ("pay", 3)]


async def test_closing_sends_the_pending_calls_that_wait_for_their_turn(fleet):
    shop = Shop()
    await fleet.worker(shop.add("pay", "write", shop.held).tools)
    client, session = await fleet.client(), fleet.session()
    results = await client.run(session).call_all([("pay", {"n": 1}), ("pay", {"n": 2})], step="s", wait=0)
    closing = asyncio.create_task(client.__aexit__())
    await shop.started()
    shop.go.set()
    await closing

    assert (await (await fleet.client()).run(session).result(results[1].call_id)).effect == "applied"


async def test_a_write_whose_deadline_passes_before_its_turn_is_known_not_to_have_run(fleet):
    shop = Shop()
    await fleet.worker(shop.add_plain("pay", "write", shop.held_plain).tools)
    run = (await fleet.client()).run(fleet.session())
    await run.catalog()
    results = await run.call_all([("pay", {"n": 1}), ("pay", {"n": 2})], step="s", timeout=0.5)
    shop.go_plain.set()

    assert (results[1].code, results[1].effect) == ("TIMEOUT", "none")
    assert ("pay", 2) not in shop.ran


async def test_asking_a_silent_fleet_ends_with_the_wait(fleet):
    run = (await fleet.client()).run(fleet.session())
    sent = await run.call("pay", timeout=60, wait=0)
    result = await run.result(sent.call_id, wait=0.1)
    assert (result.code, result.effect) == ("PENDING", "unknown")


async def test_time_in_line_counts_against_a_calls_wait_for_the_catalog(h, monkeypatch):
    patience = []

    async def learn_nothing(self, session, seconds):
        patience.append(seconds)
        await asyncio.sleep(0.05)

    monkeypatch.setattr(Catalogs, "learn", learn_nothing)
    run = h.run()
    await asyncio.gather(*(run.call("look", timeout=30) for _ in range(3)))
    assert patience[2] < 2 - 0.08


async def test_replicas_of_a_service_each_get_their_own_results(fleet):
    tools = Toolbox()
    schema = {"properties": {"n": {"type": "integer"}}}
    tools.add("echo", description="", schema=schema, handler=lambda c, a: a["n"], effect="read", roles=[])
    await fleet.worker(tools)
    replicas = [await fleet.client() for _ in range(17)]  # more than there are partitions

    results = await asyncio.gather(
        *(c.run(fleet.session()).call("echo", {"n": n}) for n, c in enumerate(replicas))
    )

    assert [result.value for result in results] == list(range(17))


def test_importing_the_client_loads_neither_redis_nor_the_executor():
    code = "import sys; from toolbus import Client; print({'redis', 'toolbus_executor'} & {*sys.modules})"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_sessions_that_see_the_same_tools_share_one_catalog(harness):
    h = await harness(Shop().add("look", "read").add("pay", "write", roles=["payer"]).tools)
    first, payer, second = [await h.run(roles=[role]).catalog() for role in ("team-1", "payer", "team-2")]

    assert [[tool.name for tool in tools] for tools in (first, payer)] == [["look"], ["look", "pay"]]
    assert first[0] is second[0] is payer[0]


async def test_an_expired_session_does_not_keep_another_from_learning_its_tools(harness):
    h = await harness(Shop().add("orders.pay", "write").tools)
    old = h.run(ttl=1)
    h.clock.advance(5)

    results = await asyncio.gather(*(run.call(portable_name("orders.pay")) for run in (old, h.run())))

    assert [result.code for result in results] == ["UNAUTHENTICATED", "OK"]


async def deployed(fleet, old, new):
    """A client that has listed the old toolbox, and its clock, once the new one serves."""
    clock, worker = Clock(), await fleet.worker(old)
    client = await fleet.client(clock=clock)
    for roles in ([], ["b"]):
        await client.run(fleet.session(roles=roles)).catalog()
    await worker.drained()
    await fleet.worker(new)
    return client, clock


async def test_a_read_that_has_become_a_write_runs_only_once_the_client_knows(fleet):
    shop = Shop().add("x", "write")
    client, _ = await deployed(fleet, Shop().add("x", "read").tools, shop.tools)
    run = client.run(fleet.session())

    refused = await run.call("x", step="1")
    assert (refused.code, refused.reason, refused.effect, shop.ran) == (
        "RETRYABLE",
        "tool_changed",
        "none",
        [],
    )
    assert (await run.call("x", step="2")).effect == "applied"


async def test_a_busy_role_does_not_keep_the_tools_of_another_stale(fleet):
    old, new = (Shop().add("a", "read").add("b", "read", roles=["b"], timeout=t).tools for t in (1, 900))
    client, clock = await deployed(fleet, old, new)
    clock.advance(31)

    assert (await client.run(fleet.session()).call("a")).ok
    assert (await client.run(fleet.session(roles=["b"])).call("b")).ok

    await until(lambda: client._catalogs.known["b"].timeout == 900)


@pytest.mark.parametrize("expired", [False, True])
async def test_an_untrusted_envelope_is_kept_until_the_ledger_has_seen_it(h, monkeypatch, expired):
    run_script, outage = ClockedStore.run, [True]

    async def down_for_listings(store, prefix, arguments, confirm):
        if outage and b"toolbus.tools" in arguments[0]:
            raise ConnectionError("down")
        return await run_script(store, prefix, arguments, confirm)

    await h.run().catalog()
    run = h.client.run(h.session(session_id="s", untrusted=True), refresh=lambda: h.session(session_id="s"))
    h.clock.advance(run.session.expires_at - h.clock() + (1 if expired else -50))
    monkeypatch.setattr(ClockedStore, "run", down_for_listings)

    assert (await run._fresh_session())._claims.untrusted
    outage.clear()
    h.clock.advance(3)
    assert (await run.call("pay")).code == "APPROVAL_REQUIRED"
    assert not run.session._claims.untrusted


async def test_a_session_that_gets_no_answer_keeps_no_other_from_its_catalog(h):
    strangers = Keys(keygen.generate("harness")["issuer"], "issuer")
    issuer = Issuer(keys=strangers, fleet=h.client._settings.fleet)
    unanswered = asyncio.create_task(
        h.client.run(issuer.issue(tenant="a", user="u", roles=[], service="harness")).catalog()
    )
    await until(lambda: h.audit)

    listed = await asyncio.gather(*(h.run().catalog() for _ in range(20)))

    assert ({len(tools) for tools in listed}, unanswered.done()) == ({2}, False)
    unanswered.cancel()


async def test_sessions_that_ask_at_once_download_a_catalog_once(h, monkeypatch):
    download, downloads = Catalogs._download, []
    monkeypatch.setattr(catalogs, "_BORROWED_SECONDS", 0)
    monkeypatch.setattr(Catalogs, "_download", lambda *given: downloads.append(1) or download(*given))

    listed = await asyncio.gather(*(h.run().catalog() for _ in range(20)))

    assert ({len(tools) for tools in listed}, downloads) == ({2}, [1])


def test_a_message_does_not_run_into_the_advice():
    result = Result("", Outcome("NOT_FOUND", message="no such order"))

    assert result.text == "Error NOT_FOUND: no such order. Check the id with the user."


class Refund(BaseModel):
    amount_due: float | None = Field(None, alias="amountDue")


def test_arguments_are_sent_as_they_are_or_not_at_all():
    given = {
        "refund": Refund(amountDue=math.nan),
        "a": Decimal("1E+2"),
        "on": date(2027, 1, 2),
        "é": "\ud800",
    }
    sent = '{"refund":{"amountDue":NaN},"a":"100","on":"2027-01-02","é":"\\ud800"}'
    assert encode_arguments(given) == sent.encode()
    for secret in (
        SecretStr("DE02"),
        RootModel[SecretStr]("DE02"),
        RootModel[dict[str, SecretStr]]({"a": "DE02"}),
    ):
        with pytest.raises(TypeError, match="get_secret_value"):
            encode_arguments({"iban": secret})
    cents = RootModel[Annotated[Decimal, PlainSerializer(lambda d: int(d * 100), when_used="json")]]
    assert encode_arguments({"a": cents(Decimal("12.50"))}) == b'{"a":1250}'


async def test_a_mapping_is_no_list_of_roles(h):
    with pytest.raises(ValueError, match="mapping"):
        h.session(roles={"admin": False})


async def test_a_slow_renewal_takes_no_time_from_the_wait_for_the_catalog(h, monkeypatch):
    patience = []

    async def learn_nothing(self, session, seconds):
        patience.append(seconds)

    monkeypatch.setattr(Catalogs, "learn", learn_nothing)
    run = h.run()
    monkeypatch.setattr(run, "_renew", lambda: asyncio.sleep(0.02))
    await asyncio.gather(run.catalog(), run._prepare(["unheard_of"], 30, None))
    assert patience == [2]
