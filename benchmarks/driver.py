"""A client in a process of its own, which runs the jobs that it is sent."""

import asyncio
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from benchmarks.load import PATIENCE_SECONDS, Job, Meter, Sample, closed_loop, open_loop, rss_mb
from benchmarks.workload import collect_rarely

_FIRST_GUESS = 10_000  # calls a second


class RanOut(Exception):
    """The job was faster than its sessions were issued for. The next try gets more."""


class Driver:
    """`module` has the `caller`. `servers` are the processes whose CPU and memory each sample holds."""

    def __init__(self, module: str, env: Mapping[str, str], servers: Mapping[str, int]) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_main, args=(module, dict(env), theirs), daemon=True)
        self._process.start()
        theirs.close()
        assert self._process.pid is not None
        self.pids = {"client": self._process.pid, **servers}
        self._allowance: dict[str, float] = {}  # for each kind of job, the rate to issue sessions for

    def run(self, job: Job) -> Sample:
        return side_by_side([self], job)[0]

    def prepare(self, job: Job) -> None:
        """Do all that comes before the clock starts."""
        self._kind = repr(replace(job, seconds=0))
        self._allowed = self._allowance.get(self._kind, min(_FIRST_GUESS, 1000 * job.in_flight))
        rate = job.rate or self._allowed
        calls = job.calls or job.width + int(rate * (job.lead_in + job.seconds))
        self._pipe.send((replace(job, calls=calls), self.pids))
        self._answer()

    def start(self) -> None:
        self._pipe.send("start")

    def peak_mb(self, pid: int) -> float:
        """The most memory that a process holds until the job has ended."""
        peak, ends = rss_mb(pid), time.monotonic() + PATIENCE_SECONDS
        while not self._pipe.poll(0.1) and time.monotonic() < ends:
            peak = max(peak, rss_mb(pid))
        return peak

    def finish(self) -> Sample:
        sample: Sample | None = self._answer()
        if sample is None:
            self._allowance[self._kind] = 2 * self._allowed
            raise RanOut
        self._allowance[self._kind] = max(self._allowance.get(self._kind, 0), 1.5 * sample.per_second)
        return sample

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _answer(self) -> Any:
        if not self._pipe.poll(PATIENCE_SECONDS):
            raise TimeoutError(f"The client said nothing for {PATIENCE_SECONDS} s.")
        answer = self._pipe.recv()
        if isinstance(answer, str):
            raise RuntimeError(f"The client failed, so the run does not count.\n{answer}")
        return answer


def side_by_side(
    drivers: list[Driver], job: Job, watch: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> list[Sample]:
    """Run a job on all at once, inside `watch`, and again if any ran out of sessions."""
    while True:
        samples = []
        for driver in drivers:
            driver.prepare(job)
        with watch():
            for driver in drivers:
                driver.start()
            for driver in drivers:
                with suppress(RanOut):
                    samples.append(driver.finish())
        if len(samples) == len(drivers):
            return samples


def _main(module: str, env: dict[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    os.environ.clear()
    os.environ.update(env)
    try:
        uvloop.run(_serve(module, pipe))
    except* EOFError:
        pass
    except* Exception as failures:
        pipe.send("".join(traceback.format_exception(failures.exceptions[0])))


async def _serve(module: str, pipe: Connection) -> None:
    async with import_module(module).caller() as make_lanes:
        while True:
            job, pids = await asyncio.to_thread(pipe.recv)
            lanes = make_lanes(job)
            collect_rarely()
            pipe.send(None)
            await asyncio.to_thread(pipe.recv)
            pipe.send(await (open_loop if job.rate else closed_loop)(job, lanes, Meter(pids)))
            del lanes
