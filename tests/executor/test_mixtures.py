"""Seeded mixtures of every option, refusal and request. Single tests meet few of their pairs."""

import asyncio
import random
from collections import Counter

import pytest

from tests.executor.shop import Args
from toolbus import Approval, Rate, Toolbox, ToolError

_FAULTS = ("no_ledger", "write_no_ledger")
_OPTIONS = {
    "any": {
        "authorize": lambda ctx, args: args.n != 2,
        "rate": Rate(20, per=60, by="user"),
        "untrusted": True,
        "audit_args": ["n"],
        "roles": ["clerk"],
    },
    "read": {"cache": 30},
    "write": {
        "resource": ["a:{n}", "b:1"],
        "repeatable": True,
        "allow_untrusted": True,
        "reconcile": lambda ctx, args: None,
        "approval": Approval(roles=[], when=lambda ctx, args: args.n != 1),
    },
}


class Mixture:
    def __init__(self, seed):
        self.chance, self.tools = random.Random(seed), Toolbox()
        self.starts, self.results = Counter(), []
        for name, effect in zip("abcde", ["read", "read", "write", "write", "write"], strict=True):
            options = (_OPTIONS["any"] | _OPTIONS[effect]).items()
            chosen = {option: value for option, value in options if self.chance.random() < 0.35}
            self.tools.tool(name=name, effect=effect, **{"roles": []} | chosen)(self.handler(effect))

    def handler(self, effect):
        async def handle(ctx, args: Args):
            """Does as its argument says."""
            await asyncio.sleep(0.002)
            if args.n == 3:
                raise ToolError("NOT_FOUND")
            if effect == "write":
                self.starts[ctx.idempotency_key] += 1
            if args.n == 4:
                raise ToolError("TIMEOUT")
            return ctx.tenant

        return handle

    async def call(self, h, run):
        pick = self.chance.choice
        options = {"step": pick([None, "1", "2"]), "idempotency_key": pick([None, None, "k", "l"])}
        result = await run.call(
            pick("abcdecdez"), {"n": pick([0, 0, 1, 2, 3, 4, "bad"])}, wait=pick([None, None, 0]), **options
        )
        self.results.append((run, result))

    async def ask_after(self, h, _):
        if self.results:
            run, earlier = self.chance.choice(self.results[-8:])
            other = h.client.run(run.session)
            ask = self.chance.choice([run.result, run.resume, other.resume, run.cancel])
            self.results.append((run, await ask(earlier.call_id)))

    async def decide(self, h, _):
        desk = h.client.approvals(h.session(tenant="acme", user="boss", kind="approver"))
        for request in await desk.list():
            await desk.decide(request.id, approve=self.chance.random() < 0.8)

    async def operate(self, h, _):
        operator = h.client.operator(h.session(tenant="*", user="op", kind="operator"))
        switch = self.chance.choice([("tool", "c"), ("tool", "a"), ("writes", "")])
        await (operator.disable if self.chance.random() < 0.25 else operator.enable)(*switch)


@pytest.mark.parametrize("harness", ["real redis"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
async def test_no_mixture_breaks_the_executor_or_starts_a_write_twice(harness, caplog, seed):
    mixture = Mixture(seed)
    h, pick = await harness(mixture.tools), mixture.chance.choice
    sessions = [
        h.session(tenant="acme", roles=["clerk"]),
        h.session(tenant="acme", roles=["clerk"], untrusted=True, max_calls=8),
        h.session(tenant="acme", roles=[], max_session_calls=30),
        h.session(tenant="rival", roles=["clerk"]),
    ]
    runs = [h.client.run(pick(sessions)) for _ in range(8)]
    deeds = [*[mixture.call] * 6, *[mixture.ask_after] * 3, mixture.decide, mixture.operate]
    for _ in range(50):
        await asyncio.gather(*(pick(deeds)(h, pick(runs)) for _ in range(4)))

    assert not [event for event in h.audit if event["reason"] in _FAULTS]
    assert "failed" not in caplog.text
    assert set(mixture.starts.values()) <= {1}
    assert len({result.code for _, result in mixture.results}) > 4
    shown = [(run, result) for run, result in mixture.results if result.ok and "withheld" not in result.text]
    assert all(result.value == run.session.tenant for run, result in shown)
