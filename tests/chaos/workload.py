"""The scenarios that agent services play. One's seed and number decide all that it asks."""

import asyncio
import random
import time
from itertools import count

from tests.chaos.terms import APPROVED, IDEMPOTENT, RATED

TENANTS = 24
RESOURCES = 12  # of each tenant, under the same names
DEADLINE_SECONDS = 150  # longer than any episode, so that silence is the fleet's fault
CALLS_PER_SCENARIO = 4  # about
READS = ["read", "read", "read_plain", "read_cached"]
WRITES = ["append", "append_plain", "charge", IDEMPOTENT]


class Scenario:
    def __init__(self, client, issuer, journal, seed, number, lease):
        self._client, self._issuer, self._journal, self._lease = client, issuer, journal, lease
        self._name = f"{client.service}-{number}"
        self._random = random.Random(f"{seed} {self._name}")
        self._intents = count()
        self.tenant, self.neighbour = (f"tenant-{n}" for n in self._random.sample(range(TENANTS), 2))
        self._user = f"user-{self._random.randrange(3)}"
        (self._plot,) = self._random.choices(list(PLOTS), PLOTS.values())

    @property
    def resumable(self):
        """Whether each of its writes has a step or a host key, so that playing it again is harmless."""
        return self._plot in (Scenario.steps, Scenario.host_key, Scenario.approval, Scenario.long_call)

    async def play(self):
        await self._plot(self)

    async def reads(self):
        run, job = self._run(), self._job()
        for _ in range(2):
            await asyncio.gather(*(self._call(run, self._random.choice(READS), job) for _ in range(2)))

    async def writes(self):
        """A model that says the same thing twice."""
        run, tool, job = self._run(), self._random.choice(WRITES), self._job()
        await self._call(run, "read", self._job())
        await self._call(run, tool, job)
        await self._call(run, tool, job)
        await self._call(run, self._random.choice(WRITES), self._job())

    async def steps(self):
        """Rounds from a checkpoint, at times on two replicas at once."""
        rounds = [(self._random.choice(WRITES), self._job()) for _ in range(2)]

        async def replica():
            run = self._run()
            for step, (tool, job) in enumerate(rounds):
                await asyncio.gather(
                    self._call(run, "read_cached", job, step=f"s{step}"),
                    self._call(run, tool, job, step=f"s{step}"),
                )

        await asyncio.gather(*(replica() for _ in range(self._random.choice([1, 1, 2]))))

    async def host_key(self):
        """One key from three sessions: two at once, and one afterwards."""
        tool, job = self._random.choice(WRITES), self._job()

        def send(session):
            return self._call(self._run(session=session), tool, job, idempotency_key=job["intent"])

        await asyncio.gather(send("a"), send("b"))
        await send("c")

    async def long_call(self):
        run, tool = self._run(), self._random.choice(WRITES)
        seconds = self._random.choice([1, 1, 2, 3, 1.25 * self._lease])
        job = self._job(seconds=seconds, resources=[f"slow-{self._random.randrange(RESOURCES)}"])
        result = await self._call(run, tool, job, step="s", wait=0.3)
        if result.code == "PENDING":
            await self._note("result", self.tenant, job, self._run().result(result.call_id), tool)

    async def approval(self):
        run, job = self._run(), self._job()
        verdicts = self._random.choice([[True], [True], [True, True], [True, False], [False]])
        resumes, early = self._random.choice([1, 2]), self._random.random() < 0.3
        held = await self._call(run, APPROVED, job, step="s")
        if held.code != "APPROVAL_REQUIRED":
            return

        def decide(kind, tenant, approve):
            session = self._session(tenant, user="boss", roles=["supervisor"], kind="approver")
            decision = self._client.approvals(session).decide(held.approval_id, approve=approve)
            return self._note(kind, tenant, job, decision)

        def resume():
            resumed = self._run().resume(held.call_id, timeout=DEADLINE_SECONDS)
            return self._note("resume", self.tenant, job, resumed, APPROVED)

        if early:
            await asyncio.gather(resume(), decide("trespass", self.neighbour, True))
        await asyncio.gather(*(decide("approve" if yes else "deny", self.tenant, yes) for yes in verdicts))
        await asyncio.gather(*(resume() for _ in range(resumes)))
        await resume()

    async def budget(self):
        run = self._run(max_calls=2)
        calls = [(self._random.choice(WRITES), self._job()) for _ in range(3)]
        await asyncio.gather(*(self._call(run, tool, job, budget=(self._name, 2)) for tool, job in calls))

    async def rate(self):
        run = self._run()
        await asyncio.gather(*(self._call(run, RATED, self._job(resources=[])) for _ in range(3)))

    async def neighbours(self):
        """Two tenants with the same user, session, run, key and arguments."""
        tool, job = self._random.choice(WRITES), self._job()
        mine, theirs = self._run(), self._run(self.neighbour)
        result = await self._call(mine, tool, job, idempotency_key=job["intent"])
        await self._note("trespass", self.neighbour, job, theirs._state(result.call_id))
        await self._call(theirs, tool, job, idempotency_key=job["intent"])
        for run in (mine, theirs):
            await self._call(run, "read_cached", job)

    async def mishap(self):
        """A write that goes wrong by itself, and is then asked after and tried again."""
        run, tool, more = self._run(), self._random.choice(WRITES), {}
        trouble = self._random.choice(["refuse", "fail_before", "fail_after", "overrun", "hurry", "cancel"])
        if trouble == "overrun":
            tool, job = "overrun", self._job(seconds=0.8)
        elif trouble == "hurry":
            job, more = self._job(), {"timeout": self._random.choice([0.02, 0.2, 2])}
        elif trouble == "cancel":
            job, more = self._job(seconds=1), {"wait": self._random.choice([0, 0.3])}
        else:
            job = self._job(mishap=trouble)
        first = await self._call(run, tool, job, step="s", **more)
        after = run.cancel if trouble == "cancel" else run.result
        await self._note("result", self.tenant, job, after(first.call_id), tool)
        await self._call(self._run(), tool, job, step="s")

    def _job(self, **fixed):
        names = self._random.sample(range(RESOURCES), self._random.choice([0, 1, 1, 2]))
        return {
            "intent": f"{self._name}-{next(self._intents)}",
            "seconds": self._random.choice([0, 0.02, 0.1, 0.3]),
            "resources": [f"order-{name}" for name in names],
        } | fixed

    def _session(self, tenant, **more):
        given = {"user": self._user, "roles": [], "ttl": 3600} | more
        return self._issuer.issue(tenant=tenant, service=self._client.service, **given)

    def _run(self, tenant=None, session="", **more):
        issued = self._session(tenant or self.tenant, session_id=self._name + session, **more)
        return self._client.run(issued, id="run")

    def _call(self, run, tool, job, budget=None, **options):
        answer = run.call(tool, job, **{"timeout": DEADLINE_SECONDS} | options)
        return self._note("read" if tool in READS else "write", run.session.tenant, job, answer, tool, budget)

    async def _note(self, kind, tenant, job, answer, tool="", budget=None):
        name = f"{self._name} {time.time_ns()} {id(answer)}"
        risky = self._plot is Scenario.mishap
        facts = (kind, tenant, job["intent"], time.time(), tool, self._client.service, risky, budget)
        self._journal.add("asked", name, *facts)
        result = await answer
        said = (result.call_id, result.code, result.effect, result.reason, result.value)
        self._journal.add("answered", name, time.time(), *said)
        return result


PLOTS = {
    Scenario.reads: 25,
    Scenario.writes: 20,
    Scenario.steps: 15,
    Scenario.host_key: 10,
    Scenario.approval: 10,
    Scenario.long_call: 5,
    Scenario.neighbours: 5,
    Scenario.mishap: 4,
    Scenario.budget: 3,
    Scenario.rate: 3,
}
