"""The correct actions of tau2-retail, through real Kafka with every record delivered twice."""

import asyncio
import copy
import json
from collections import Counter, defaultdict

from pydantic import create_model

from tests.arguments import bfcl
from tests.fleet import until
from tests.replays.retail import READS, WRITES, Database
from toolbus import Toolbox, ToolError
from toolbus_schemas import topics
from toolbus_schemas.bus.kafka import KafkaBus

ACTIONS = READS | WRITES


class Twice:
    """A publisher that sends every record a second time."""

    def __init__(self, publisher):
        self._publisher = publisher

    def send(self, *record, **more):
        self._publisher.send(*record, **more)
        return self._publisher.send(*record, **more)

    def __getattr__(self, name):
        return getattr(self._publisher, name)


def directly(db, action):
    try:
        return "OK", copy.deepcopy(ACTIONS[action["name"]](db, **action["arguments"]))
    except ToolError as error:
        return error.code, None


async def test_every_task_ends_in_the_same_database_as_by_direct_calls(fleet, monkeypatch, no_rule):
    folder = bfcl.folder("tau2-retail")
    tables, tasks = (json.loads((folder / name).read_text()) for name in ("db.json", "tasks.json"))
    databases, writes, tools = defaultdict(lambda: Database(tables)), Counter(), Toolbox()
    for name, function in ACTIONS.items():

        async def handler(ctx, args, name=name):
            writes[name] += name in WRITES
            return copy.deepcopy(ACTIONS[name](databases[ctx.tenant], **args))

        schema = create_model(name, **function.__annotations__).model_json_schema()
        options = {"effect": "write" if name in WRITES else "read", "roles": [], "authorize": no_rule}
        tools.add(name, description=name, schema=schema, handler=handler, **options)

    open_publisher = KafkaBus.publisher

    async def doubled(bus):
        return Twice(await open_publisher(bus))

    monkeypatch.setattr(KafkaBus, "publisher", doubled)
    await fleet.worker(tools)
    client = await fleet.client()

    async def replay(task):
        tenant, expected = f"task-{task['id']}", Database(tables)
        run, results = client.run(fleet.session(tenant=tenant)), []
        for action in task["evaluation_criteria"]["actions"]:
            results.append(result := await run.call(action["name"], action["arguments"]))
            assert (result.code, result.value) == directly(expected, action), (tenant, action)
        return tenant, expected, results

    ended = await asyncio.gather(*map(replay, tasks))
    results = [result for *_, results in ended for result in results]
    assert (len(ended), len(results)) == (114, 550)

    # Only once the second deliveries are answered too is it too late for a write to run again.
    async def all_answered_twice():
        answers = Counter(record.key for record in await fleet.records(topics.results(fleet.name, "agent")))
        return all(answers[result.call_id.encode()] == 4 for result in results)

    await until(all_answered_twice)
    assert writes.total() == 176
    assert sum(result.effect == "applied" for result in results) > 160
    for tenant, expected, _ in ended:
        assert databases[tenant].changed == expected.changed, tenant
