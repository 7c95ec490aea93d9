"""The worker: one executor's life, from its checks at start to its drain."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from toolbus_schemas import topics
from toolbus_schemas.bus import Bus, Record
from toolbus_schemas.keys import KeyFile, Keys
from toolbus_schemas.settings import ExecutorSettings, SettingsError
from toolbus_schemas.settings.sources import tool_secrets

from .builtin import builtin_tools
from .context import Surroundings
from .gate import Gate
from .hints import Hints
from .judging import Judge
from .ledger import Ledger, LedgerDown
from .ledger.store import Store
from .observer import Observer
from .outbox import Outbox
from .pipeline import Pipeline
from .policy import Policy
from .recall import Recall
from .seats import Seats, weight_of
from .secrets import Secrets
from .stalls import StallWatch
from .threads import Threads
from .toolbox import Toolbox
from .upkeep import Upkeep

log = logging.getLogger("toolbus")

# Small slices keep calls from travelling as one convoy, with each end waiting for the other.
_SLICE = 64
_QUICK_DRAIN_SECONDS = 1
_FLUSH_SECONDS = 5


@dataclass(frozen=True)
class Status:
    ready: bool  # it takes calls, and Redis answers
    stuck: bool  # only a restart will help
    in_flight: int
    lag: int
    unknown_outcomes: int
    waiting_approvals: int
    refused: bool = False  # Kafka refuses its credentials


class Worker:
    """`async with` starts it, and drains it. `serve` takes calls until `stop` is called."""

    def __init__(
        self,
        toolbox: Toolbox,
        settings: ExecutorSettings,
        keys: KeyFile | Keys,
        bus: Bus,
        store: Store,
        secrets: Secrets,
        observer: Observer | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._toolbox, self._settings, self._keys, self._bus, self._store = (
            toolbox,
            settings,
            keys,
            bus,
            store,
        )
        self._secrets, self._observer, self._clock = secrets, observer or Observer(), clock
        self._load = 0  # the weight of the records that are not finished
        self._serving = self._stopping = False
        self._patience: asyncio.Timeout | None = None  # with the running calls, in a drain

    async def __aenter__(self) -> Worker:
        if missing := self._secrets.missing():
            raise SettingsError(
                f"Tools declare secrets that have no value: {', '.join(missing)}. "
                "Set TOOLBUS_SECRET_<NAME>, or put a file of that name in TOOLBUS_TOOL_SECRETS_DIR."
            )
        async with AsyncExitStack() as stack:
            await self._assemble(stack)
            try:
                # Before any call is taken: this begins the ledger's epoch, and lists this executor's tools.
                await self._upkeep.tick(patience=10)
            except LedgerDown:
                raise SettingsError(
                    "The Redis of TOOLBUS_REDIS does not run the ledger; see the log."
                ) from None
            self._upkeeping = asyncio.create_task(self._upkeep.run())
            stack.callback(self._upkeeping.cancel)
            fleet = self._settings.fleet
            self._group = await self._bus.group(topics.calls(fleet), topics.executor_group(fleet))
            stack.push_async_callback(self._drain)
            self._stack = stack.pop_all()
        self._serving = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def serve(self) -> None:
        pipeline = self.pipeline
        while not self._stopping:
            if pipeline.outbox.failure:
                raise pipeline.outbox.failure
            if self._upkeeping.done():
                self._upkeeping.result()  # without it, no lease is renewed and no timeout strikes
            if self._load >= self._settings.max_calls:
                await self._group.fetch(0)
                continue
            if pipeline.ledger.congested():
                # Calls wait in Kafka rather than here, where they would use up their tenant's share.
                await (self._group.fetch(0) if pipeline.ledger.failing() else asyncio.sleep(0.001))
                continue
            records = await self._group.fetch(min(_SLICE, self._settings.max_calls - self._load))
            self._load += sum(map(weight_of, records))
            pipeline.take(records)
            await asyncio.sleep(0)

    def stop(self, impatient: bool = False) -> None:
        """Impatience counts only late in a drain, since one key press can signal twice."""
        self._stopping = True
        if impatient and self._patience:
            with suppress(RuntimeError):  # the wait is over already
                self._patience.reschedule(0)

    def status(self) -> Status:
        if not self._serving:
            # With no load there may be no pipeline yet.
            return Status(False, False, len(self.pipeline.serving) if self._load else 0, 0, 0, 0)
        return Status(
            ready=not self._stopping and not self.pipeline.ledger.failing(),
            stuck=not self._stopping and self._group.stuck(),
            in_flight=len(self.pipeline.serving),
            lag=self._group.lag(),
            unknown_outcomes=self._upkeep.unknown_outcomes,
            waiting_approvals=self._upkeep.waiting_approvals,
            refused=self._group.refused(),
        )

    async def _assemble(self, stack: AsyncExitStack) -> None:
        toolbox, settings, clock, fleet = self._toolbox, self._settings, self._clock, self._settings.fleet
        lifespan = AsyncExitStack()
        stack.push_async_callback(_leave, lifespan)
        surroundings = Surroundings(
            await lifespan.enter_async_context(toolbox.opened()), self._secrets, clock
        )
        stack.push_async_callback(surroundings.close)
        if any(tool.hosts for tool in toolbox.tools.values()):
            surroundings.egress.warm_up()
        threads = Threads()
        stack.callback(threads.close)
        ledger = Ledger(self._store, fleet, settings.lease_seconds, clock, self._observer.ledger_answered)
        stack.push_async_callback(ledger.close)
        publisher = await self._bus.publisher()
        stack.push_async_callback(publisher.close)
        await publisher.partitions(topics.dead(fleet))
        audit_partitions = await publisher.partitions(topics.audit(fleet))
        outbox = Outbox(publisher, fleet, self._keys, clock, audit_partitions, self._finish)
        stack.callback(outbox.close)

        tools = dict(toolbox.tools)
        gate = Gate(tools, self._keys, fleet, surroundings)
        judge = Judge(toolbox.errors, self._secrets.redactor)
        policy = Policy(toolbox, surroundings, judge, threads)
        self.pipeline = Pipeline(
            toolbox=toolbox,
            surroundings=surroundings,
            gate=gate,
            seats=Seats(settings),
            policy=policy,
            ledger=ledger,
            judge=judge,
            threads=threads,
            recall=Recall(gate, policy, ledger, outbox, self._secrets.redactor, clock),
            publisher=publisher,
            outbox=outbox,
            hints=Hints(publisher, fleet),
            observer=self._observer,
            group=topics.executor_group(fleet),
        )
        tools |= builtin_tools(self.pipeline)
        stack.callback(StallWatch(self.pipeline.tool_in).stop)
        self._upkeep = Upkeep(self.pipeline, settings.kafka_session_seconds)

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [task for task in (*self.pipeline.serving.values(), *self.pipeline.errands) if not task.done()]

    def _finish(self, records: list[Record]) -> None:
        self._load -= sum(map(weight_of, records))
        for record in records:
            self._group.finish(record)

    async def _drain(self) -> None:
        """Hand the partitions over at once, then let running calls end: none becomes unknown."""
        self._stopping = True
        limit = self._settings.drain_seconds
        await self._settle(_QUICK_DRAIN_SECONDS if limit is None else min(limit, _QUICK_DRAIN_SECONDS))
        self._serving = False
        await self._group.close()
        self.pipeline.waits.leaving = True
        with suppress(LedgerDown):
            await self._upkeep.tick()
        if running := self.pipeline.running:
            names = ", ".join(sorted({execution.call.tool.name for execution in running.values()}))
            log.info("Waiting for %d running calls of %s. Ctrl-C abandons them.", len(running), names)
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._patience:
                # A call whose claim is on its way may start meanwhile, so the deadlines are read again.
                while limit is None and (left := self._longest_deadline()) > 0:
                    await self._settle(left)
                await self._settle(2 * _FLUSH_SECONDS if limit is None else limit)
        if tasks := self._tasks():
            log.warning("Abandoning %d calls. Another executor takes them over.", len(tasks))
            self.pipeline.surroundings.closing = True
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def _longest_deadline(self) -> float:
        deadlines = (execution.call.deadline / 1000 for execution in self.pipeline.running.values())
        return max(deadlines, default=0) - self._clock()

    async def _settle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while tasks := self._tasks():
                    await asyncio.wait(tasks)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.pipeline.outbox.flushed()


async def _leave(lifespan: AsyncExitStack) -> None:
    try:
        async with asyncio.timeout(2 * _FLUSH_SECONDS):
            await lifespan.aclose()
    except TimeoutError:  # say, a pool that waits for an abandoned handler's connection
        log.warning("The toolbox's lifespan did not end in time.")


def declared_secrets(toolbox: Toolbox, settings: ExecutorSettings) -> Secrets:
    names = {name for tool in toolbox.tools.values() for name in tool.secrets}
    given = {variable: value for variable, value in os.environ.items() if value.strip()}
    return Secrets(names, settings.tool_secrets_dir, tool_secrets() | given)
