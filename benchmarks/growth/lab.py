"""What every check has to work with."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.driver import Driver
from benchmarks.load import Job, Sample
from benchmarks.rig import Rig, Servers
from benchmarks.stats import Figure
from toolbus.local.dev import executor_settings, prepare
from toolbus_schemas.bus.admin import apply_topics

TOOLBOX = "benchmarks.growth.tools:tools"

Trial = Callable[[], Sample]


@dataclass
class Lab:
    rig: Rig
    servers: Servers
    quick: bool
    saved: dict[str, Any] = field(default_factory=dict)  # goes into the JSON, beside the figures

    def size[Size](self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    def job(self, job: Job) -> Job:
        return replace(job, seconds=self.size(2, 1))

    def fleet(self, one_partition: bool = False, **env: str) -> Servers:
        """New topics and ledger keys, on the shared servers."""
        servers = self.servers.using(TOOLBUS_FLEET=f"bench-{os.urandom(4).hex()}", **env)
        settings = executor_settings(servers.env)
        asyncio.run(apply_topics(settings, partitions=1) if one_partition else prepare(settings))
        return servers

    def executor(self, *options: str, **env: str) -> Servers:
        """An executor in a new fleet."""
        return self.rig.executor(self.fleet(False, **env), TOOLBOX, *options)

    def client(self, servers: Servers) -> Driver:
        """One that has made some calls already."""
        driver = self.rig.driver(servers)
        driver.run(Job(in_flight=32).exactly(self.size(2000, 200)))
        return driver

    def trial(self, driver: Driver, job: Job) -> Trial:
        return lambda: driver.run(self.job(job))

    def interleave(self, trials: Mapping[str, Trial]) -> list[list[Sample]]:
        """The samples of each trial, in the order given."""
        rounds = [[trial() for trial in trials.values()] for _ in range(self.size(3, 1))]
        samples = [list(each) for each in zip(*rounds, strict=True)]
        self.saved.update(zip(trials, samples, strict=True))
        return samples


Check = Callable[[Lab], Iterator[Figure]]
