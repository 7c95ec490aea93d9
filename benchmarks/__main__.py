"""toolbus, taskiq and FastAPI, interleaved in one run. Writes JSON and a chart to benchmarks/out/."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from benchmarks import chart, report
from benchmarks.driver import Driver, side_by_side
from benchmarks.load import Job, Sample
from benchmarks.rig import OUT, Rig, profiled
from benchmarks.stats import Figure, Spread, number
from benchmarks.workload import LARGE_BYTES, Lookup

SYSTEMS = ("toolbus", "taskiq", "fastapi")
SCENARIOS = {
    "reads": Job(),
    "latency": Job(in_flight=1),
    "open": Job(),  # at half the rate of the reads
    "writes": Job(Lookup("update_account")),
    "short": Job(per_session=3),
    "large": Job(Lookup("lookup_history", LARGE_BYTES)),
}
# The peers know neither sessions nor writes: to them, those calls are the reads.
TOOLBUS_ONLY = ("open", "writes", "short")

Samples = dict[str, list[Sample]]  # by "scenario system"
Reading = Callable[[Sample], float]
RATE: Reading = attrgetter("per_second")
P50: Reading = attrgetter("p50_ms")
P99: Reading = attrgetter("p99_ms")


def server_cpu(sample: Sample) -> float:
    return sample.cpu_us["server"]


# A name, then one median over another, then the target.
TARGETS: list[tuple[str, str, Reading, str, Reading, Any, float]] = [
    ("Reads, to taskiq", "reads toolbus", RATE, "reads taskiq", RATE, ">=", 3),
    ("Reads, to FastAPI", "reads toolbus", RATE, "reads fastapi", RATE, ">", 1),
    ("Executor CPU, to taskiq's worker", "reads toolbus", server_cpu, "reads taskiq", server_cpu, "<=", 0.4),
    ("Writes with a resource, to taskiq", "writes toolbus", RATE, "reads taskiq", RATE, ">=", 2),
    ("Three calls a session, to taskiq", "short toolbus", RATE, "reads taskiq", RATE, ">=", 1.5),
    ("7.5 KB results, to taskiq", "large toolbus", RATE, "large taskiq", RATE, ">=", 2),
    ("p50 of one call, to taskiq", "latency toolbus", P50, "latency taskiq", P50, "<=", 1.6),
    ("p99 at half of capacity, to that p50", "open toolbus", P99, "latency toolbus", P50, "<=", 10),
]


def plan(scenarios: list[str], systems: list[str]) -> list[tuple[str, str]]:
    """What is asked for, and what its targets are measured against."""
    pairs = {(name, system) for name in scenarios for system in systems}
    if "open" in scenarios:
        pairs |= {("reads", "toolbus"), ("latency", "toolbus")}
    if {"writes", "short"} & set(scenarios):
        pairs.add(("reads", "taskiq"))
    return [
        (name, system)
        for name in SCENARIOS
        for system in systems
        if (name, system) in pairs and (system == "toolbus" or name not in TOOLBUS_ONLY)
    ]


def measure(drivers: dict[str, Driver], options: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    for repeat in range(options.repeats):
        # Each system takes its turn at going first.
        first = repeat % len(drivers)
        for name, system in plan(options.only, [*drivers][first:] + [*drivers][:first]):
            job, driver = replace(SCENARIOS[name], seconds=options.seconds), drivers[system]
            if name == "open":
                job = replace(job, rate=Spread.of(map(RATE, samples["reads toolbus"])).median / 2)
            if options.profile and system == "toolbus":
                [sample] = side_by_side([driver], job, partial(profiled, driver.pids, name))
            else:
                sample = driver.run(job)
            samples[f"{name} {system}"].append(sample)
            progress = f"{repeat + 1}/{options.repeats} {name} {system}: {number(sample.per_second)}/s"
            print(progress, file=sys.stderr)
    return dict(samples)


def judge(samples: Samples) -> Iterator[Figure]:
    for name, ours, our_reading, theirs, their_reading, must_be, target in TARGETS:
        if ours in samples and theirs in samples:
            top = Spread.of(map(our_reading, samples[ours])).median
            bottom = Spread.of(map(their_reading, samples[theirs])).median
            yield Figure(name, top / bottom, "x", must_be, target, f"{number(top)} / {number(bottom)}")
    if "reads toolbus" in samples:
        most = max(sample.rss_mb["server"] for sample in samples["reads toolbus"])
        yield Figure("Executor's memory", most, "MB", "<", 150)


def show(samples: Samples) -> None:
    def medians(readings: list[dict[str, float]], *roles: str) -> list[str]:
        return [
            number(Spread.of(r[role] for r in readings).median) if role in readings[0] else ""
            for role in roles
        ]

    rows = [
        (
            name,
            *(str(Spread.of(map(reading, runs))) for reading in (RATE, P50, P99)),
            *medians([run.cpu_us for run in runs], "client", "server", "kafka", "redis"),
            *medians([run.rss_mb for run in runs], "client", "server"),
        )
        for name, runs in samples.items()
    ]
    cpu = ("client µs", "server µs", "Kafka µs", "Redis µs")
    heads = ("", "round trips/s", "p50 ms", "p99 ms", *cpu, "client MB", "server MB")
    report.table("Medians (lowest-highest), and CPU for each call", heads, rows)


def draw(samples: Samples) -> None:
    panels = {
        title: {
            system: Spread.of(map(reading, samples[f"{name} {system}"]))
            for system in SYSTEMS
            if f"{name} {system}" in samples
        }
        for title, name, reading in (
            ("Round trips a second, 256 in flight", "reads", RATE),
            ("The same with 7.5 KB results", "large", RATE),
            ("Server CPU for each call, µs (less is better)", "reads", server_cpu),
            ("Median latency of one call, ms (less is better)", "latency", P50),
        )
    }
    if drawn := {title: bars for title, bars in panels.items() if bars}:
        chart.draw(drawn, OUT / "peers.png")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SCENARIOS, default=[*SCENARIOS], help="scenarios; all by default")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="all by default")
    add("--repeats", type=int, default=5, help="runs of each (5)")
    add("--seconds", type=float, default=3, help="length of a run (3)")
    add("--warm-up", type=float, help="seconds of load first (60 with the full compiler, else 5)")
    add("--compiler", choices=("full", "quick"), help="Kafka's; full unless --only or --systems is given")
    add("--profile", action="store_true", help="record toolbus with py-spy; it slows the run")
    options = parser.parse_args()
    if options.repeats < 1 or options.seconds <= 0:
        parser.error("--repeats and --seconds must be above 0")
    systems = [*dict.fromkeys(system for _, system in plan(options.only, options.systems))]
    if not systems:
        parser.error(f"only toolbus runs {', '.join(TOOLBUS_ONLY)}")
    whole = len(options.only) == len(SCENARIOS) and len(systems) == len(SYSTEMS)
    options.compiler = options.compiler or ("full" if whole else "quick")
    if options.warm_up is None:
        options.warm_up = 60 if options.compiler == "full" else 5

    with Rig() as rig:
        starters = {
            "toolbus": lambda: rig.driver(rig.executor(rig.dev(options.compiler == "full"))),
            "taskiq": rig.taskiq,
            "fastapi": rig.fastapi,
        }
        drivers = {system: starters[system]() for system in systems}
        for system, driver in drivers.items():
            print(f"Warming up {system}", file=sys.stderr)
            # Only Java needs long. It compiles by the number of requests, and small batches make the most.
            seconds = max(options.warm_up if system == "toolbus" else min(options.warm_up, 2), 1)
            for in_flight in (4, 256):
                driver.run(Job(in_flight=in_flight, seconds=seconds / 2))
        samples = measure(drivers, options)
        trace_bytes = rig.trace_bytes

    figures = list(judge(samples))
    show(samples)
    report.show("Targets", figures)
    report.save("peers", figures, options=vars(options), samples=samples, trace_bytes=trace_bytes)
    draw(samples)
    if "toolbus" in systems and not trace_bytes:
        sys.exit("No trace was exported, so this was not the stated workload.")


if __name__ == "__main__":
    main()
