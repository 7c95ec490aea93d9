"""Memory under many calls, CPU under none, and how soon the commands start."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.growth.lab import TOOLBOX, Check, Lab
from benchmarks.growth.shapes import Sleep
from benchmarks.growth.tools import MOST_ASLEEP
from benchmarks.load import Job, cpu_seconds
from benchmarks.rig import Rig
from benchmarks.stats import Figure, number
from toolbus.local.dev import executor_settings
from toolbus_schemas import topics
from toolbus_schemas.bus.admin import describe_group

_EXECUTOR_MB = 150
_BACKLOG_SECONDS = 600


def sleeping(lab: Lab) -> Iterator[Figure]:
    count = lab.size(10_000, 1000)
    caps = {f"TOOLBUS_{kind}_CALLS": str(2 * count) for kind in ("MAX", "TENANT", "TOOL")}
    driver = lab.client(lab.executor(**caps))
    driver.prepare(Job(Sleep("sleep_async", 5), in_flight=count, live_sessions=count // 20).exactly(count))
    driver.start()
    peak = driver.peak_mb(driver.pids["server"])
    driver.finish()
    at_once = int(Path(psutil.Process(driver.pids["server"]).cwd(), MOST_ASLEEP).read_text())
    yield Figure("Calls asleep for 5 s at once", at_once, "calls", ">=", count)
    yield Figure("Executor's memory with them", peak, "MB", "<", 400)


def million(lab: Lab) -> Iterator[Figure]:
    driver, count = lab.client(lab.executor()), lab.size(1_000_000, 10_000)
    peaks, samples = [], []
    for _ in range(10):  # in parts, so that the stock of sessions is the same size throughout
        driver.prepare(Job().exactly(count // 10))
        driver.start()
        peaks.append(driver.peak_mb(driver.pids["server"]))
        samples.append(driver.finish())
    lab.saved["million"] = samples
    rates = f"{number(samples[0].per_second)}/s at first, {number(samples[-1].per_second)}/s at last"
    yield Figure(f"Executor's memory over {count:,} calls", max(peaks), "MB", "<", _EXECUTOR_MB, rates)
    early, late = samples[1].rss_mb["client"], samples[-1].rss_mb["client"]
    detail = f"{number(early)} to {number(late)} MB"
    yield Figure("Client's memory at the end, to that after a fifth", late / early, "x", "<=", 1.1, detail)


def backlog(lab: Lab) -> Iterator[Figure]:
    servers, count = lab.fleet(), lab.size(200_000, 12_000)
    with Rig() as briefly:  # for the client to learn the tools
        briefly.executor(servers, TOOLBOX)
        driver = lab.client(servers)
    settings = executor_settings(servers.env)
    group = (topics.calls(settings.fleet), topics.executor_group(settings.fleet))

    def sent() -> int:
        state = asyncio.run(describe_group(settings, *group))
        return state.lag + sum(state.committed.values())

    wanted, ends = sent() + count, time.monotonic() + _BACKLOG_SECONDS / 2
    driver.prepare(Job(in_flight=count, live_sessions=256, timeout=_BACKLOG_SECONDS).exactly(count))
    driver.start()
    while sent() < wanted:
        if time.monotonic() > ends:
            raise TimeoutError("The backlog never reached Kafka.")
        time.sleep(0.5)
    executor, began = lab.rig.executor(servers, TOOLBOX).pids["server"], time.monotonic()
    peak = driver.peak_mb(executor)
    detail = f"drained in {number(time.monotonic() - began)} s"
    driver.finish()
    yield Figure(f"Executor's memory over a backlog of {count:,}", peak, "MB", "<", _EXECUTOR_MB, detail)


def idle(lab: Lab) -> Iterator[Figure]:
    executor, seconds = lab.client(lab.executor()).pids["server"], lab.size(15, 3)
    time.sleep(1)
    before = cpu_seconds(executor)
    time.sleep(seconds)
    yield Figure("An idle executor's CPU", (cpu_seconds(executor) - before) / seconds * 100, "%", "<", 3)


def start(lab: Lab) -> Iterator[Figure]:
    def dev_seconds() -> float:
        with Rig() as rig:
            began = time.monotonic()
            rig.child(["toolbus", "dev"], {})
            return time.monotonic() - began

    def help_seconds() -> float:
        began = time.monotonic()
        subprocess.run([Path(sys.executable).with_name("toolbus"), "--help"], check=True, capture_output=True)
        return time.monotonic() - began

    yield Figure("toolbus --help", median(help_seconds() for _ in range(lab.size(9, 3))), "s", "<", 0.3)
    ready = median(dev_seconds() for _ in range(lab.size(3, 1)))
    yield Figure("toolbus dev is ready, in a new folder", ready, "s", "<=", 10)


CHECKS: list[Check] = [sleeping, million, backlog, idle, start]
