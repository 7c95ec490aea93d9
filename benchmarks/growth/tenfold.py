"""From the usual size to ten times it, how the CPU for each call grows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean, median

from benchmarks.driver import Driver, side_by_side
from benchmarks.growth.lab import Check, Lab, Trial
from benchmarks.growth.shapes import AnyOf, LongArguments, LongResult, needs_approval
from benchmarks.load import Job, Sample
from benchmarks.stats import Figure, number
from benchmarks.workload import Lookup

_WRITES = Job(Lookup("update_account"))


def rise(name: str, usual: list[Sample], tenfold: list[Sample], most: float = 1.25) -> Figure:
    """Of the client, the executor, and all with the servers, the one that rose most: a sum could hide it."""

    def cost(samples: list[Sample], role: str) -> float:
        return median(sum(s.cpu_us.values()) if role == "all" else s.cpu_us[role] for s in samples)

    costs = {role: (cost(usual, role), cost(tenfold, role)) for role in ("client", "server", "all")}
    detail = ", ".join(f"{role} {number(low)} to {number(high)}" for role, (low, high) in costs.items())
    return Figure(name, max(high / low for low, high in costs.values()), "x", "<=", most, f"µs: {detail}")


def compare(lab: Lab, name: str, usual: Trial, tenfold: Trial, most: float = 1.25) -> Figure:
    before, after = lab.interleave({f"{name}: usual": usual, f"{name}: tenfold": tenfold})
    return rise(name, before, after, most)


def compare_jobs(lab: Lab, driver: Driver, name: str, usual: Job, tenfold: Job) -> Figure:
    return compare(lab, name, lab.trial(driver, usual), lab.trial(driver, tenfold))


def tools(lab: Lab) -> Iterator[Figure]:
    usual, tenfold = (
        lab.trial(lab.client(lab.executor(BENCH_TOOLS=str(count))), Job(AnyOf(count))) for count in (50, 500)
    )
    yield compare(lab, "Tools, 50 to 500", usual, tenfold)


def tenants(lab: Lab) -> Iterator[Figure]:
    yield compare_jobs(lab, lab.client(lab.executor()), "Tenants, 10 to 100", Job(), Job(tenants=100))


def sessions(lab: Lab) -> Iterator[Figure]:
    count = lab.size(1000, 100)
    name = f"Live sessions, {count:,} to {count * 10:,}"
    yield compare_jobs(
        lab, lab.client(lab.executor()), name, Job(live_sessions=count), Job(live_sessions=count * 10)
    )


def runs(lab: Lab) -> Iterator[Figure]:
    driver = lab.client(lab.executor())
    for kind, job in (("Reads", Job()), ("Writes", _WRITES)):
        # Sessions are as long on both sides, and few enough for their runs to reach the full length.
        job = replace(job, in_flight=16, per_session=200)
        yield compare_jobs(lab, driver, f"{kind} in a run, 20 to 200", job, replace(job, per_run=200))


def in_flight(lab: Lab) -> Iterator[Figure]:
    count = lab.size(256, 64)
    # Over the same sessions, so that a short run opens no more envelopes for each call.
    usual, tenfold = (Job(in_flight=n, live_sessions=256, lead_in=1) for n in (count, count * 10))
    yield compare_jobs(
        lab, lab.client(lab.executor()), f"Calls in flight, {count} to {count * 10:,}", usual, tenfold
    )


def approvals(lab: Lab) -> Iterator[Figure]:
    driver, count, asking = lab.client(lab.executor()), lab.size(1000, 200), Job(needs_approval, in_flight=32)
    writes, requests, waiting = [], [], 0
    for wanted in (count, count * 10):
        driver.run(asking.exactly(wanted - waiting))
        writes += lab.interleave({f"Writes beside {wanted} approvals": lab.trial(driver, _WRITES)})
        requests.append([driver.run(asking.exactly(count))])
        waiting = wanted + count
    sizes = f"{count:,} to {count * 10:,}"
    yield rise(f"Waiting approvals, {sizes}: a write", writes[0], writes[1])
    yield rise(f"Waiting approvals, {sizes}: one more", requests[0], requests[1])


def together(drivers: list[Driver], job: Job) -> Sample:
    """The clients run side by side. Each sees all of the servers' CPU, but only its own calls."""
    samples = side_by_side(drivers, job)
    rate = sum(sample.per_second for sample in samples)
    cpu_us = {
        role: (sum if role == "client" else fmean)([s.cpu_us[role] * s.per_second for s in samples]) / rate
        for role in samples[0].cpu_us
    }
    return replace(samples[0], calls=sum(s.calls for s in samples), per_second=rate, cpu_us=cpu_us)


def replicas(lab: Lab) -> Iterator[Figure]:
    servers, job = lab.executor(), lab.job(Job(in_flight=25, lead_in=1))
    alone, many = [lab.client(lab.executor())], [lab.rig.driver(servers) for _ in range(lab.size(10, 3))]
    name = f"Client replicas, 1 to {len(many)}, each with 25 in flight"
    yield compare(lab, name, partial(together, alone, job), partial(together, many, job))


def sizes(lab: Lab) -> Iterator[Figure]:
    driver = lab.client(lab.executor())
    for kind, shape, size in (("Arguments", LongArguments, 4000), ("Results", LongResult, 7500)):
        jobs = (Job(shape(n), in_flight=64).exactly(lab.size(2000, 300)) for n in (size, size * 10))
        usual, tenfold = (partial(driver.run, job) for job in jobs)
        yield compare(lab, f"{kind}, {size:,} to {size * 10:,} bytes", usual, tenfold, most=10)


CHECKS: list[Check] = [tools, tenants, sessions, runs, in_flight, approvals, replicas, sizes]
