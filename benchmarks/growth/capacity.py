"""What one read and one write cost in CPU, on Kafka and in Redis, and the plan that follows from it."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from redis import Redis

from benchmarks import report
from benchmarks.caller import SERVICE
from benchmarks.driver import Driver
from benchmarks.growth.lab import Check, Lab
from benchmarks.growth.planning import RATES, REFERENCE, Cost, Stored, ceilings, needs
from benchmarks.load import Job
from benchmarks.stats import Figure, number
from benchmarks.workload import Lookup
from toolbus_schemas import topics


def log_bytes(kafka: int, topic: str) -> int:
    logs = Path(psutil.Process(kafka).cwd()).glob(f"data/{topic}-*/*.log")
    return sum(log.stat().st_size for log in logs)


def ledger_share(redis: Any, keys: set[bytes], grown: float, age: float) -> dict[str, Stored]:
    """Share `grown` among the kinds of key. MEMORY USAGE alone leaves out Redis's tables of keys."""
    asked = redis.pipeline(transaction=False)
    for key in keys:
        asked.memory_usage(key, samples=0).pttl(key)
    answers = asked.execute()
    sizes: Counter[str] = Counter()
    held: Counter[str] = Counter()
    for key, size, left_ms in zip(keys, answers[::2], answers[1::2], strict=True):
        if size:
            kind = key.decode().split(":")[3]
            sizes[kind] += size
            held[kind] += size * (left_ms / 1000 + age)
    return {
        kind: Stored(grown * size / sizes.total(), held[kind] / size) for kind, size in sizes.most_common()
    }


def measure(driver: Driver, env: dict[str, str], job: Job) -> Cost:
    kept = topics.plan(env["TOOLBUS_FLEET"], [SERVICE])
    redis: Any = Redis.from_url(env["TOOLBUS_REDIS"])

    def ledger_bytes() -> int:
        memory = redis.info("memory")
        buffers = ("mem_clients_normal", "mem_aof_buffer")
        return int(memory["used_memory"] - sum(memory[name] for name in buffers))

    with redis:
        driver.prepare(job)
        keys, memory = set(redis.scan_iter(count=5000)), ledger_bytes()
        logs = {topic: log_bytes(driver.pids["kafka"], topic.name) for topic in kept}
        began = time.monotonic()
        driver.start()
        sample = driver.finish()
        grown, age = (ledger_bytes() - memory) / job.calls, (time.monotonic() - began) / 2
        ledger = ledger_share(redis, set(redis.scan_iter(count=5000)) - keys, grown, age)
    kafka = {
        topic.name.split(".")[1]: Stored(added / job.calls, topic.retention_seconds)
        for topic in kept
        if (added := log_bytes(driver.pids["kafka"], topic.name) - logs[topic])
    }
    return Cost(sample.cpu_us, kafka, ledger)


def capacity(lab: Lab) -> Iterator[Figure]:
    servers = lab.executor()
    driver = lab.client(servers)
    for kind, tool in (("read", "lookup_account"), ("write", "update_account")):
        # Sessions take turns, so nearly all of them make their full 20 calls.
        cost = measure(
            driver, servers.env, Job(Lookup(tool), live_sessions=64).exactly(lab.size(30_000, 4000))
        )
        limits, plan = ceilings(cost), {str(rate): needs(cost, rate) for rate in RATES}
        lab.saved[kind] = {"measured": cost, "computed": plan, "runs_out_at": limits, "of": REFERENCE}

        rows = [
            (
                name,
                *(number(row[name]) for row in plan.values()),
                number(limits[name]) if name in limits else "",
            )
            for name in needs(cost, 1)
        ]
        heads = ("", *(f"{rate:,}/s" for rate in RATES), "runs out at, calls/s")
        report.table(f"Computed, not measured: {kind}s at the default retention", heads, rows)

        each = ", ".join(f"{role} {number(cpu)}" for role, cpu in cost.cpu_us.items())
        yield Figure(f"CPU for a {kind}", sum(cost.cpu_us.values()), "µs", detail=each)
        for place, stores in (("Kafka", cost.kafka), ("Redis", cost.redis)):
            each = ", ".join(
                f"{name} {s.size:.0f} for {number(s.seconds / 3600)} h" for name, s in stores.items()
            )
            yield Figure(f"{place} for a {kind}", sum(s.size for s in stores.values()), "bytes", detail=each)
        first, rate = next(iter(limits.items()))
        yield Figure(f"Computed: what {kind}s use up first", rate, "calls/s", detail=first)
    print(f"What runs out is that of {REFERENCE}.\n")


CHECKS: list[Check] = [capacity]
