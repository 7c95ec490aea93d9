"""The client's end of toolbus."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain, cycle, repeat

from benchmarks.load import Job, Lane
from benchmarks.workload import Call
from toolbus import Client, Issuer, Run, Session

SERVICE = "bench"
_DEFAULT_RUN_CALLS = 25  # each call is a round of its own


def issue(job: Job, count: int) -> list[Session]:
    issuer = Issuer()
    budget = job.per_run if job.per_run > _DEFAULT_RUN_CALLS else None
    return [
        issuer.issue(
            tenant=f"{job.tenant_prefix}-{number % job.tenants}",
            user=f"user-{number}",
            roles=["account:read", "account:write"],
            service=SERVICE,
            max_rounds=budget,
            max_calls=budget,
        )
        for number in range(count)
    ]


def lanes(client: Client, job: Job) -> list[Lane]:
    """Sessions are issued here, before the clock starts. None is used for more than `per_session` calls."""
    sessions = issue(job, math.ceil(job.calls / job.per_session) + 2 * job.width)

    def conversations(place: int) -> Iterator[Run]:
        # First sessions end at different times, so that new envelopes arrive evenly and not in waves.
        for calls in chain([1 + place * job.per_session // job.width], repeat(job.per_session)):
            session = sessions.pop()
            for made in range(0, calls, job.per_run):
                yield from repeat(client.run(session), min(job.per_run, calls - made))

    async def send(runs: Iterator[Run], call: Call) -> None:
        result = await next(runs).call(call.tool, call.arguments, timeout=job.timeout)
        call.check(result.code, result.value, result)

    each = [conversations(place) for place in range(job.width)]
    if job.live_sessions:
        in_turn = (next(runs) for runs in cycle(each))
        return [partial(send, in_turn)] * job.in_flight
    return [partial(send, runs) for runs in each]


@asynccontextmanager
async def caller() -> AsyncIterator[Callable[[Job], list[Lane]]]:
    async with Client(SERVICE) as client:
        yield partial(lanes, client)
