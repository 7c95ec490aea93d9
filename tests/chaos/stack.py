"""One fleet under load: its servers, three executors, three agent services, and its history."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from tests.chaos.history import Attempt, Event, History, Journal
from tests.chaos.processes import Agent, Program
from tests.chaos.workload import DEADLINE_SECONDS
from tests.servers import Cluster, Proxy, Sentinel, Standalone, wait_for
from toolbus import keyfiles
from toolbus.local.dev import executor_settings, fleet_settings, prepare
from toolbus_consumers.verifier import Verifier
from toolbus_schemas import topics
from toolbus_schemas.bus.admin import apply_topics, describe_group
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.events import DEAD_LETTER, decode_call
from toolbus_schemas.keys import KeyFile

ROOT = Path(__file__).parents[2]
SERVICES = ["support", "billing", "research"]
EXECUTORS = 3
PARTITIONS = 6
POISON = b"poison"
REDIS = {
    "standalone": Standalone,
    "sentinel": Sentinel,
    "cluster": lambda folder: Cluster(folder, replicas=1),
}
_AUDITED = ("call_id", "subject", "tenant", "tool", "code", "effect", "reason")


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as threads:
        for job in [threads.submit(job) for job in jobs]:
            job.result()


class Stack:
    def __init__(self, folder, kafka, mode, options):
        self.folder, self.kafka, self.mode, self.options = folder, kafka, mode, options
        self.fleet = f"chaos-{os.urandom(4).hex()}"
        self.history = History(options.lease)
        self._numbers = count(1)
        self._programs = []

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        options, keys = self.options, self.folder / "keys"
        self.redis = self._stack.enter_context(REDIS[self.mode](self.folder / "redis"))
        url = self.redis.url
        if self.mode == "standalone":
            self.proxy = self._stack.enter_context(Proxy(self.redis.primary().port))
            url = self.proxy.url
        keyfiles.create(keys, "chaos")
        self._env = os.environ | fleet_settings(self.fleet, self.kafka.bootstrap, url, keys)
        self._env |= {
            "TOOLBUS_LEASE_SECONDS": str(options.lease),
            "TOOLBUS_KAFKA_SESSION_SECONDS": str(options.lease),
            "TOOLBUS_LOG_FORMAT": "json",
            "CHAOS_EFFECTS": str(self.folder / "effects"),
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        }
        self.settings = executor_settings(self._env)
        self.bus = KafkaBus(self.settings)
        asyncio.run(apply_topics(self.settings, SERVICES, PARTITIONS))
        asyncio.run(prepare(self.settings))

        self.executors = [self.new_executor() for _ in range(EXECUTORS)]
        together(*(executor.start for executor in self.executors))
        each = (options.seed, options.rate / len(SERVICES), options.lease)
        self.agents = [Agent(self.folder / service, service, each, self._env) for service in SERVICES]
        for agent in self.agents:
            self._stack.callback(agent.dismiss)
        together(*(agent.start for agent in self.agents))

    def new_executor(self):
        folder = self.folder / f"executor-{next(self._numbers)}"
        executor = Program(folder, ["toolbus", "run", self.options.toolbox], self._env)
        self._programs.append(executor)
        self._stack.callback(executor.close)
        return executor

    @contextmanager
    def noting(self, kind, pid=0):
        start = time.time()
        yield
        self.history.events.append(Event(kind, start, time.time(), pid))

    def calls(self):
        for agent in self.agents:
            agent.catch_up()
        return sum(len(agent.questions) for agent in self.agents)

    def wait_calm(self):
        """Wait for the answer to each call made so far. One that never comes is the checker's business."""
        now = time.time()

        def calm():
            self.calls()
            waiting = (question for agent in self.agents for question in agent.open.values())
            return not any(question.asked < now and question.kind != "result" for question in waiting)

        with suppress(TimeoutError):
            wait_for(calm, "answers", DEADLINE_SECONDS + 10)

    def finish(self):
        """Let the work run out, stop everything, and give the history."""
        history = self.history
        together(*(agent.stop for agent in self.agents))
        group = (self.settings, topics.calls(self.fleet), topics.executor_group(self.fleet))
        try:
            wait_for(lambda: not asyncio.run(describe_group(*group)).lag, "commits", DEADLINE_SECONDS + 30)
        except TimeoutError:
            history.errors.append(f"Records were never finished: {asyncio.run(describe_group(*group))}")
        together(*(executor.stop for executor in self.executors))
        self.calls()
        history.questions = [question for agent in self.agents for question in agent.questions]
        history.attempts = self._attempts()
        history.errors += [line for program in self._programs + self.agents for line in program.errors]
        asyncio.run(self._read_topics())
        return history

    def _attempts(self):
        attempts, journal = {}, Journal(self.folder / "effects")
        for kind, name, *facts in journal.news():
            if kind == "start":
                attempts[name] = Attempt(*facts)
            else:
                setattr(attempts[name], kind, facts[0])
        journal.close()
        return list(attempts.values())

    async def _read_topics(self):
        history = self.history
        verifier = Verifier(KeyFile(Path(self._env["TOOLBUS_AUDITOR_KEYS"]), "auditor"), self.fleet)
        async for record in self._scan(topics.audit):
            history.audit += [{name: event[name] for name in _AUDITED} for event in verifier.feed(record)]
        history.audit_findings = [str(finding) for finding in verifier.report().findings]
        async for record in self._scan(topics.calls):
            if record.key == POISON:
                history.poison.add(f"{record.topic}:{record.partition}:{record.offset}")
            else:
                history.records.add(decode_call(record.value)["call_id"])
        async for record in self._scan(topics.dead):
            history.dead.add("{topic}:{partition}:{offset}".format(**DEAD_LETTER.decode(record.value)))

    async def _scan(self, topic):
        async for records in self.bus.scan(topic(self.fleet)):
            for record in records:
                yield record
