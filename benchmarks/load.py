"""Ways to send load: a fixed number of calls in flight, or arrivals on a schedule."""

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

import psutil

from benchmarks.stats import percentile
from benchmarks.workload import Call, Lookup, Shape

# One conversation after another: it makes a call and checks the result.
Lane = Callable[[Call], Awaitable[None]]

PATIENCE_SECONDS = 900
_numbers = count(os.getpid() * 10**8)


@dataclass(frozen=True)
class Job:
    shape: Shape = field(default_factory=Lookup)
    in_flight: int = 256
    seconds: float = 3
    lead_in: float = 0.3  # seconds of load before the clock starts
    calls: int = 0  # the most that may be sent; sessions are issued for them all
    rate: float = 0  # arrivals a second, whatever is still in flight
    per_session: int = 20
    per_run: int = 20
    tenants: int = 10
    tenant_prefix: str = "tenant"
    live_sessions: int = 0  # if set, calls take turns among this many sessions
    timeout: float | None = None

    @property
    def width(self) -> int:
        """How many sessions are open at a time. The lead-in lasts until there was a call for each."""
        return self.live_sessions or self.in_flight

    def exactly(self, calls: int) -> Job:
        """This many calls, all of them measured."""
        return replace(self, calls=calls, lead_in=0, seconds=PATIENCE_SECONDS)


@dataclass(frozen=True)
class Sample:
    calls: int
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: dict[str, float]  # for each call, by process
    rss_mb: dict[str, float]


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Of a process, its threads and its children, living or not."""
    total = 0.0
    for process in family(pid):
        try:
            total += sum(process.cpu_times()[:4])
        except psutil.NoSuchProcess:
            continue
    return total


def rss_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


class Meter:
    """The calls that finish, and the CPU that is used, between `start` and `stop`."""

    def __init__(self, pids: Mapping[str, int]) -> None:
        self._pids = pids
        self.start()

    def start(self) -> None:
        self._cpu = {name: cpu_seconds(pid) for name, pid in self._pids.items()}
        self.latencies: list[float] = []
        self._began = time.perf_counter()

    def stop(self) -> Sample:
        seconds, calls = time.perf_counter() - self._began, len(self.latencies)
        used = {name: cpu_seconds(pid) - self._cpu[name] for name, pid in self._pids.items()}
        return Sample(
            calls,
            calls / seconds,
            percentile(self.latencies, 50) * 1000,
            percentile(self.latencies, 99) * 1000,
            {name: cpu / calls * 1e6 for name, cpu in used.items()},
            {name: rss_mb(pid) for name, pid in self._pids.items()},
        )


async def closed_loop(job: Job, lanes: list[Lane], meter: Meter) -> Sample | None:
    """Each lane sends its next call when the last has come back.

    Only the steady state is measured, so there is no sample if the calls ran out before the time did.
    """
    left = job.calls

    async def keep_busy(lane: Lane) -> None:
        nonlocal left
        while left > 0:
            left -= 1
            call, began = job.shape(next(_numbers)), time.perf_counter()
            await lane(call)
            meter.latencies.append(time.perf_counter() - began)

    work = asyncio.gather(*map(keep_busy, lanes))
    if job.seconds == PATIENCE_SECONDS:
        await work
        return meter.stop()
    while not (await asyncio.wait([work], timeout=job.lead_in))[0]:
        if len(meter.latencies) >= job.width:
            meter.start()
            break
    await asyncio.wait([work], timeout=job.seconds)
    steady, left = left > 0 and not work.done(), 0
    sample = meter.stop() if steady else None
    await work
    return sample


async def open_loop(job: Job, lanes: list[Lane], meter: Meter) -> Sample:
    """Poisson arrivals. Each is timed from when it was due, so a stall counts against all that it delays."""

    async def arrive(lane: Lane, due: float, measured: bool) -> None:
        await lane(job.shape(next(_numbers)))
        if measured:
            meter.latencies.append(time.perf_counter() - due)

    chance, due, unmeasured = random.Random(0), time.perf_counter(), int(job.rate * job.lead_in)
    async with asyncio.TaskGroup() as calls:
        for index in range(job.calls):
            if index == unmeasured:
                paused = time.perf_counter()
                meter.start()
                due += time.perf_counter() - paused
            due += chance.expovariate(job.rate)
            while (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))  # uvloop would spin on anything shorter
            calls.create_task(arrive(lanes[index % len(lanes)], due, index >= unmeasured))
    return meter.stop()
