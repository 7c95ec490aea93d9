"""The orders example. What happened is read from its database, not from toolbus."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest

from examples.orders.database import SHOP, Database
from examples.orders.tools import tools
from tests.fleet import Fleet, until
from tests.servers import RedisNode
from toolbus import Client
from toolbus.testing import Harness

TARGET = "examples.orders.tools:tools"
ADA = {"tenant": SHOP, "user": "ada", "roles": ["shop:read", "shop:write"]}
MUG, KETTLE, TENT = ({"order_id": f"ord_{number}"} for number in (1, 2, 3))

DIES_AFTER_COMMIT = """
import os, signal
from examples.orders.tools import tools

refund = tools.tools["refund_order"].handler

def refund_and_die(ctx, args):
    refund(ctx, args)
    os.kill(os.getpid(), signal.SIGKILL)

tools.tools["refund_order"].handler = refund_and_die
"""


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("ORDERS_DB", str(tmp_path / "orders.db"))
    return Database(tmp_path / "orders.db")


@pytest.fixture
def refunds(tmp_path):
    def read():
        with closing(sqlite3.connect(tmp_path / "orders.db")) as connection:
            return connection.execute("SELECT order_id, cents FROM refunds ORDER BY rowid").fetchall()

    return read


@pytest.fixture
async def run():
    async with Harness(tools) as harness:
        yield harness.run(**ADA)


def supervisor(fleet, client, user="sue"):
    return client.approvals(fleet.session(SHOP, user, ["supervisor"], kind="approver"))


async def test_a_search_stays_in_the_tenant_and_takes_text_as_text(run):
    found = await run.call("search_products", {"text": "CAMPING"})

    assert [product["sku"] for product in found.value] == ["kettle", "tent"]
    assert (await run.call("search_products", {"text": "%"})).value == []


@pytest.mark.parametrize("tool", ["get_order", "cancel_order", "refund_order"])
async def test_the_orders_of_others_look_absent(run, refunds, tool):
    results = [await run.call(tool, {"order_id": order}) for order in ("ord_4", "ord_5", "ord_99")]

    assert {(r.code, r.effect, r.message) for r in results} == {("NOT_FOUND", "none", "No such order.")}
    assert refunds() == []


async def test_eligibility_and_amount_come_from_the_database(run, refunds):
    refused = [await run.call("refund_order", MUG), await run.call("cancel_order", KETTLE)]
    assert {(r.code, r.effect) for r in refused} == {("PRECONDITION_FAILED", "none")}
    assert (await run.call("refund_order", KETTLE | {"cents": 9999})).code == "INVALID_ARGS"

    assert (await run.call("refund_order", KETTLE)).value == KETTLE | {"cents": 5000}  # $50 is not over $50
    assert (await run.call("cancel_order", MUG)).value["status"] == "cancelled"
    assert (await run.call("refund_order", MUG)).effect == "applied"
    assert "in full" in (await run.call("refund_order", KETTLE)).text
    assert (await run.call("get_order", MUG)).value["refunded_cents"] == 1800
    assert refunds() == [("ord_2", 5000), ("ord_1", 1800)]


async def test_a_supervisor_answers_after_everything_has_restarted(kafka, fleet_name, tmp_path, refunds):
    with RedisNode(tmp_path / "redis") as redis:
        async with Fleet(fleet_name, kafka.bootstrap, redis.url, tmp_path) as fleet:
            executor = await fleet.spawn(TARGET).ready()
            async with Client("agent", fleet=fleet_name, kafka=kafka.bootstrap, create_topics=True) as client:
                await client.run(
                    fleet.session(**ADA)
                ).catalog()  # so that the short envelope waits for nothing
                first = fleet.session(**ADA, ttl=4)
                asked = await client.run(first).call("refund_order", TENT)
            assert (asked.code, asked.effect) == ("APPROVAL_REQUIRED", "none")

            await executor.stop()
            redis.kill()
            await asyncio.to_thread(redis.start)
            await fleet.spawn(TARGET).ready()
            client = await fleet.client()
            await until(lambda: time.time() > first.expires_at)

            (request,) = await supervisor(fleet, client).list()
            assert (request.summary, request.arguments) == ("Refund $249.00 for ord_3.", TENT)
            assert (await supervisor(fleet, client).decide(request.id, approve=True)).ok
            assert (await client.run(first).resume(asked.call_id)).code == "UNAUTHENTICATED"
            assert refunds() == []

            done = await client.run(fleet.session(**ADA, session_id=first.id)).resume(asked.call_id)
            assert (done.value, done.effect) == (TENT | {"cents": 24900}, "applied")
            assert refunds() == [("ord_3", 24900)]
            (event,) = await until(lambda: fleet.audit(tool="refund_order", effect="applied"))
            assert event["approver"] == "sue"


async def test_two_approvers_and_two_resumes_refund_once(fleet, refunds):
    await fleet.worker(tools)
    clients, session = [await fleet.client(), await fleet.client()], fleet.session(**ADA)
    asked = await clients[0].run(session).call("refund_order", TENT)

    desks = [supervisor(fleet, client, user) for client, user in zip(clients, ("sue", "sam"), strict=True)]
    await asyncio.gather(*(desk.decide(asked.approval_id, approve=True) for desk in desks))
    results = await asyncio.gather(*(client.run(session).resume(asked.call_id) for client in clients))

    assert [result.value for result in results] == [TENT | {"cents": 24900}] * 2
    assert sorted(result.replayed for result in results) == [False, True]
    assert refunds() == [("ord_3", 24900)]


async def test_a_changed_amount_asks_again(fleet, database, refunds):
    await fleet.worker(tools)
    client = await fleet.client()
    run, desk = client.run(fleet.session(**ADA)), supervisor(fleet, client)
    asked = await run.call("refund_order", TENT)
    await desk.decide(asked.approval_id, approve=True)
    with database.transaction(SHOP, write=True) as shop:
        shop.add_refund("at the counter", "ord_3", 4900)

    again = await run.resume(asked.call_id)

    (request,) = await desk.list()
    assert (again.code, request.summary) == ("APPROVAL_REQUIRED", "Refund $200.00 for ord_3.")
    assert refunds() == [("ord_3", 4900)]
    await desk.decide(request.id, approve=True)
    assert (await run.resume(asked.call_id)).ok
    assert refunds() == [("ord_3", 4900), ("ord_3", 20000)]


async def test_a_refund_whose_executor_died_after_the_commit_is_reconciled(fleet, tmp_path, refunds):
    (tmp_path / "dying.py").write_text(DIES_AFTER_COMMIT)
    quick = {"TOOLBUS_LEASE_SECONDS": "2", "TOOLBUS_KAFKA_SESSION_SECONDS": "6"}
    dying = await fleet.spawn("dying:tools", PYTHONPATH=str(tmp_path), **quick).ready()
    run = (await fleet.client()).run(fleet.session(**ADA))

    call = asyncio.create_task(run.call("refund_order", KETTLE))
    await until(lambda: dying.process.poll() is not None)
    assert refunds() == [("ord_2", 5000)]
    await fleet.worker(tools)
    result = await call

    assert (result.value, result.effect, result.reason) == (KETTLE | {"cents": 5000}, "applied", "reconciled")
    assert refunds() == [("ord_2", 5000)]
