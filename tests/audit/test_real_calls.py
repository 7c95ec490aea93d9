"""From calls to a real executor, through the forwarder, to files, the verifier and the Sigma rules."""

import asyncio
import json
import os
import sys
from contextlib import closing

from pydantic import BaseModel

from tests.audit.logs import HOSTILE
from tests.audit.sigma import fired
from tests.fleet import until
from toolbus import Approval, Context, Toolbox, ToolError
from toolbus.client import requests
from toolbus.local.process import Child
from toolbus_consumers.files import verify_files
from toolbus_consumers.verifier import verify_topic
from toolbus_schemas import topics
from toolbus_schemas.audit import event_id
from toolbus_schemas.bus.admin import describe_group
from toolbus_schemas.keys import KeyFile
from toolbus_schemas.settings import AuditSettings

tools = Toolbox()


class Order(BaseModel):
    order: int


@tools.tool(effect="read", roles=["buyer"])
async def find(ctx: Context, args: Order) -> str:
    """Find an order."""
    if args.order:
        raise ToolError("NOT_FOUND", "No such order.")
    return "found"


@tools.tool(effect="write", roles=["buyer"])
async def pay(ctx: Context, args: Order) -> str:
    """Pay an order."""
    raise ConnectionError


@tools.tool(effect="irreversible", roles=["buyer"], approval=Approval(roles=["boss"]), audit_args=["order"])
async def refund(ctx: Context, args: Order) -> str:
    """Refund an order."""
    return "refunded"


async def test_each_call_has_one_id_however_often_it_is_delivered(fleet, monkeypatch):
    worker, client = await fleet.worker(tools), await fleet.client()
    run = client.run(fleet.session(roles=["buyer"]))
    held = await run.call("refund", {"order": 7})
    approvals = client.approvals(fleet.session(user="bea", roles=["boss"], kind="approver"))
    await approvals.decide((await approvals.list())[0].id, approve=True)
    assert (await run.resume(held.call_id)).code == "OK"

    shared = (await run.call("drop_db", {})).call_id
    monkeypatch.setattr(requests, "new_call_id", lambda *_: shared)
    for name, order in (("dump_users", 0), ("find", 1), ("find", 2), ("pay", 1), ("pay", 2)):
        await run.call(name, {"order": order})

    async def logged(count):
        async def enough():
            return len(await fleet.audit()) >= count

        await until(enough)
        return await fleet.audit()

    records = await fleet.records(topics.calls(fleet.name))
    first = await logged(len(records))
    assert len({event_id(one) for one in first if one["call_id"] == shared}) == 6

    publisher = await fleet.bus.publisher()
    for record in records:
        await publisher.send(record.topic, record.partition, record.key, record.value)
    await publisher.close()
    both = await logged(2 * len(records))
    await worker.drained()
    assert {one["tool"] for one in both if one["subject"] == held.call_id} >= {"refund", "toolbus.resume"}
    # The held call alone has another outcome by now.
    known = set(map(event_id, first))
    assert [one["call_id"] for one in both if event_id(one) not in known] == [held.call_id]


async def test_real_calls_reach_the_sink_and_the_rules(fleet):
    worker, client = await fleet.worker(tools), await fleet.client()

    def run(user, roles=("buyer",)):
        return client.run(fleet.session(user=user, roles=roles))

    ordinary = run("ann")
    await ordinary.call("find", {"order": 0})
    held = await ordinary.call("refund", {"order": 7})
    approvals = client.approvals(fleet.session(user="bea", roles=["boss"], kind="approver"))
    [request] = await approvals.list()
    await approvals.decide(request.id, approve=True, reason="as agreed")
    assert (await ordinary.resume(held.call_id)).code == "OK"

    pushy, prober = run("pushy", roles=()), run("prober")
    for number in range(1, 11):
        await pushy.call("find" if number % 2 else HOSTILE, {"order": 0})
        await prober.call("find", {"order": number})
    await run("unlucky").call("pay", {"order": 1})
    publisher = await fleet.bus.publisher()
    for _ in range(5):
        await publisher.send(topics.calls(fleet.name), 0, None, b"junk")
    await publisher.close()

    async def all_dead():
        return len(await fleet.dead()) >= 5

    await until(all_dead)
    await worker.drained()

    settings = AuditSettings(
        fleet=fleet.name, kafka=fleet.env["TOOLBUS_KAFKA"], auditor_keys=fleet.env["TOOLBUS_AUDITOR_KEYS"]
    )

    async def caught_up():
        group = topics.audit_group(fleet.name, "file")
        return (await describe_group(settings, topics.audit(fleet.name), group)).lag == 0

    command = [sys.executable, "-m", "toolbus", "audit", "forward", "file", "--folder", "out"]
    with closing(Child(command, fleet.folder, os.environ | fleet.env)):
        await until(caught_up)
    paths = list((fleet.folder / "out").iterdir())
    report = await asyncio.to_thread(verify_files, paths, KeyFile(settings.auditor_keys, "auditor"), True)
    assert report.ok and report.chains[0].closed and report == await verify_topic(settings)

    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    events = [line for line in lines if line["class_uid"] == 6003]

    def of(user):
        return [event for event in events if event["actor"]["user"]["uid"] == user]

    assert {user: fired(of(user)) for user in ("ann", "bea", "pushy", "prober", "unlucky", "")} == {
        "ann": set(),
        "bea": set(),
        "pushy": {"repeated_refusals"},
        "prober": {"probing_of_ids"},
        "unlucky": {"unknown_outcome"},
        "": {"failed_authentication"},
    }
    [applied] = [event for event in of("ann") if event["unmapped"]["effect"] == "applied"]
    assert applied["metadata"]["correlation_uid"] == held.call_id
    assert (applied["api"]["operation"], applied["unmapped"]["approver"]) == ("refund", "bea")
