"""Every schema of the Berkeley leaderboard as a tool of one fleet."""

import asyncio

import pytest
from jsonschema import Draft202012Validator

from tests.arguments import bfcl
from tests.arguments.test_bfcl import closed, without_stand_ins
from tests.providers.test_dispatch import names_in, response_of
from toolbus import Toolbox
from toolbus.providers import FORMATS


@pytest.mark.parametrize("harness", ["real redis"], indirect=True)
async def test_every_schema_registers_and_exports_and_its_correct_calls_run(harness, no_rule):
    async def echo(ctx, args):
        return args

    tools = Toolbox()
    for number, (name, description, schema, _) in enumerate(bfcl.tools()):
        options = {"effect": "read", "roles": [], "authorize": no_rule}
        tools.add(f"{name}.{number}", description=description, schema=schema, handler=echo, **options)
    h = await harness(tools)
    session = h.session()
    offered = [names_in(format, await h.client.run(session).tools(format)) for format in FORMATS]
    assert offered == [offered[0]] * len(FORMATS)

    async def check(number, name, schema, calls):
        response, _ = response_of(FORMATS[number % len(FORMATS)], [(name, call) for call in calls])
        async with some_at_once:
            results = (await h.client.run(session).dispatch(response)).results
        for call, result in zip(calls, results, strict=True):
            meant = without_stand_ins(schema, call)
            valid = Draft202012Validator(closed(schema)).is_valid(meant)
            assert (result.code, result.value) == (("OK", meant) if valid else ("INVALID_ARGS", None))
        return sum(result.ok for result in results)

    some_at_once = asyncio.Semaphore(16)
    cases = enumerate(zip(offered[0], bfcl.tools(), strict=True))
    ran = await asyncio.gather(*(check(n, name, schema, calls) for n, (name, (*_, schema, calls)) in cases))
    assert sum(ran) > 1100
