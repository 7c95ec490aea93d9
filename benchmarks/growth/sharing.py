"""Slow, heavy and hanging tools: what they gain from concurrency, and what they cost other tenants."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.driver import Driver
from benchmarks.growth.lab import TOOLBOX, Check, Lab, Trial
from benchmarks.growth.shapes import Hang, Sleep
from benchmarks.load import Job, Sample
from benchmarks.stats import Figure, number
from benchmarks.workload import Lookup

_FLOOD_DEADLINE_SECONDS = 3


def gain(lab: Lab, name: str, before: Trial, after: Trial, target: float) -> Figure:
    samples = lab.interleave({f"{name}: before": before, f"{name}: after": after})
    low, high = (median(sample.per_second for sample in each) for each in samples)
    return Figure(name, high / low, "x", ">=", target, f"{number(low)} to {number(high)} calls/s")


def partition(lab: Lab) -> Iterator[Figure]:
    driver = lab.client(lab.rig.executor(lab.fleet(one_partition=True), TOOLBOX))
    for kind in ("async", "plain"):
        serial, wide = (lab.trial(driver, Job(Sleep(f"sleep_{kind}", 0.05), in_flight=n)) for n in (1, 256))
        yield gain(lab, f"One partition, 50 ms {kind} tool: 256 in flight to one", serial, wide, 100)


def processes(lab: Lab) -> Iterator[Figure]:
    job = Job(Lookup("score_account"), in_flight=32, lead_in=1)
    one, two = (lab.trial(lab.client(lab.executor("--processes", n)), job) for n in "12")
    two()  # by its end, both processes have joined the group
    yield gain(lab, "A CPU-heavy tool: two processes to one", one, two, 1.5)


def resource(lab: Lab) -> Iterator[Figure]:
    job = Job(Lookup("post_entry"), in_flight=8, tenants=1).exactly(lab.size(150, 30))
    driver = lab.client(lab.executor("--processes", "2"))
    driver.run(Job(in_flight=32, seconds=2))  # by its end, both processes have joined the group
    slowest = driver.run(job).p99_ms
    name = "Eight agents on one resource and two processes: p99, to waiting in turn"
    yield Figure(name, slowest / 800, "x", detail=f"{number(slowest)} ms")


def _during(flooder: Driver, flood: Job, victim: Driver, job: Job) -> Sample:
    flooder.prepare(flood)
    victim.prepare(job)
    flooder.start()
    time.sleep(_FLOOD_DEADLINE_SECONDS - 1)  # by then the flood has filled its share
    victim.start()
    sample = victim.finish()
    flooder.finish()
    return sample


def fairness(lab: Lab) -> Iterator[Figure]:
    rate, seconds = lab.size(1000, 300), lab.size(3, 1)
    for kind, lookup in (("async", "lookup_account"), ("plain", "lookup_plain")):
        servers = lab.executor()
        victim, flooder = lab.client(servers), lab.rig.driver(servers)
        job = Job(Lookup(lookup), in_flight=16, rate=200, seconds=seconds, tenants=1)
        flood = Job(
            Hang(f"sleep_{kind}"),
            rate=rate,
            seconds=seconds + _FLOOD_DEADLINE_SECONDS,
            tenants=1,
            tenant_prefix="flood",
            timeout=_FLOOD_DEADLINE_SECONDS,
        )
        trials: dict[str, Trial] = {
            f"{kind}: alone": partial(victim.run, job),
            f"{kind}: flooded": partial(_during, flooder, flood, victim, job),
        }
        alone, flooded = (median(sample.p99_ms for sample in each) for each in lab.interleave(trials))
        name = f"p99 while another tenant sends {rate:,}/s to a hanging {kind} tool"
        yield Figure(name, flooded / alone, "x", "<=", 3, f"{number(alone)} to {number(flooded)} ms")


CHECKS: list[Check] = [partition, processes, resource, fairness]
