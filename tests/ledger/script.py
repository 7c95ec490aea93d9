"""The real script on real Redis, asked as the model is asked and answering in its words."""

import asyncio
import copy
import math
import time

from pydantic import BaseModel
from redis.asyncio import Redis

from toolbus import Approval, Issuer, Toolbox
from toolbus.testing.clock import Clock, ClockedStore
from toolbus_executor.calls import Call, Caller, Terms
from toolbus_executor.ledger import Ledger, Seen, Verdict
from toolbus_schemas import keygen
from toolbus_schemas.events import Outcome
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS, new_call_id, times_of
from toolbus_schemas.keys import Keys

# Keys expire in real time as well, which a lease this long makes too slow to matter.
LEASE_SECONDS = 800
ISSUER = Issuer(keys=Keys(keygen.generate("tests")["issuer"], "issuer"), fleet="model")
TOOLS = Toolbox()


class Nothing(BaseModel):
    pass


async def never_run(ctx, args: Nothing):
    """Only its options matter."""


TOOLS.tool(name="ordinary", effect="write", roles=[])(never_run)
TOOLS.tool(name="idempotent", effect="write", roles=[], idempotent=True)(never_run)
TOOLS.tool(name="approved", effect="write", roles=[], approval=Approval(roles=[]))(never_run)


class StillClock(Clock):
    began = int(time.time())

    def __call__(self):
        return self.began + self.ahead


class Script:
    def __init__(self, url, fleet):
        self._loop, self._clock, self._fleet = asyncio.new_event_loop(), StillClock(), fleet
        self._store = ClockedStore(Redis.from_url(url), self._clock)
        self._callers, self._calls = {}, {}
        self._ledger = self._wait(self._open())
        self._ask("tick")

    async def _open(self):
        return Ledger(self._store, self._fleet, LEASE_SECONDS, self._clock, lambda _: None)

    def close(self):
        self._empty()
        self._wait(self._ledger.close())
        self._wait(self._store.close())
        self._loop.close()

    def new_id(self):
        now = int(self._clock() * 1000)
        return new_call_id(now, now + MAX_DEADLINE_SECONDS * 1000)

    def flush(self):
        self._empty()
        self._clock.advance(1)
        self._ask("tick")

    def lapse(self):
        """In steps: after a long silence the ledger gives every lease another chance."""
        step = LEASE_SECONDS // 5
        for _ in range(5):
            self._clock.began += step
            self._ask("tick")
        # Keys age in one go, since that costs a round trip for each.
        self._clock.began -= 5 * step
        self._clock.advance(6 * step)
        self._ask("tick")

    def keep_promises(self):
        """Whether there is one. They would lapse in real time."""
        redis = self._store.redis
        return any(
            self._wait(redis.persist(key)) for key in self._wait(redis.keys(f"{self._fleet}:*:next:*"))
        )

    def claim(self, write, owner, starving=False):
        call = self._call(write, owner)
        call.starves_at = 0 if starving else math.inf
        verdict = Verdict.read(self._wait(self._ledger.claim(call)))
        if verdict.kind == "ask":
            asking = copy.copy(call)
            asking.terms = Terms("approval_policy", "", [], False, 30 * 86_400_000)
            asking.marks = verdict.marks
            verdict = Verdict.read(self._wait(self._ledger.claim(asking)))
        if verdict.kind in ("run", "rerun", "recover"):
            call.head = verdict.head
        return _said(verdict)

    def renew(self, write, owner):
        return self._wait(self._ledger.renew(self._call(write, owner))).decode()

    def finish(self, write, owner, effect, overdue):
        outcome = Outcome("OK", effect, reason="write_error")
        reply = self._ledger.finish(self._call(write, owner), outcome, outcome.encode(), overdue)
        return _said(Verdict.read(self._wait(reply)))

    def decide(self, write, approve):
        decision = {"call": self.new_id(), "approver": "boss", "approve": approve, "note": ""}
        return _shown(Seen.read(self._ask("decide", id=self._call(write).record_id, **decision)))

    def settle(self, write, effect):
        call, shard = self._call(write), self._ledger.shards[0]
        return _shown(
            self._wait(self._ledger.settle(shard, call.record_id, call, Outcome("OK", effect), "{}"))
        )

    def cancel(self, write):
        return _said(self._wait(self._ledger.ask_after(self._call(write), write.id, cancel=True)))

    def look(self, writes):
        async def at_once():
            calls = map(self._call, writes)
            return await asyncio.gather(*(self._ledger.look(call, call.record_id) for call in calls))

        return [None if seen.state == "absent" else _shown(seen) for seen in self._wait(at_once())]

    def counts(self):
        """Of unknown outcomes, and of waiting approvals."""
        return self._ask("tick")[:2]

    def _call(self, write, owner=""):
        if write.session not in self._callers:
            who = {"tenant": "acme", "user": "u1", "roles": [], "service": "agent", "max_rounds": 1000}
            session = ISSUER.issue(session_id=write.session, **who)
            self._callers[write.session] = Caller(b"", session._claims)
        if (write.id, owner) not in self._calls:
            sent_at, deadline = times_of(write.id)
            self._calls[write.id, owner] = Call(
                caller=self._callers[write.session],
                id=write.id,
                run_id="run",
                name=write.tool,
                reply_partition=0,
                sent_at=sent_at,
                deadline=deadline,
                step=write.step,
                key=write.host_key or "0",
                host_key=bool(write.host_key),
                keep=False,
                as_read=False,
                tool=TOOLS.tools[write.tool],
                hash="-".join(write.same),
                resources=(write.resource,) if write.resource else (),
                owner=owner,
                subject=write.resumes,
                resumed_in="run" if write.resumes else "",
            )
        return self._calls[write.id, owner]

    def _empty(self):
        if keys := self._wait(self._store.redis.keys(f"{self._fleet}:*")):
            self._wait(self._store.redis.delete(*keys))

    def _ask(self, op, **fields):
        return self._wait(self._ledger.ask(self._ledger.shards[0], op, **fields))

    def _wait(self, awaitable):
        return self._loop.run_until_complete(awaitable)


def _shown(seen):
    return seen.id.partition(".")[0], seen.state, seen.head.get("effect")


def _said(verdict):
    return _shown(verdict.seen) if verdict.seen else verdict.kind
