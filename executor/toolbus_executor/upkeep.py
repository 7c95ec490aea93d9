"""What an executor does between calls: renew leases, watch timeouts and the epoch, and say it is there."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import orjson

from .ledger import LedgerDown
from .pipeline import Pipeline
from .runner import Execution


class Upkeep:
    def __init__(self, pipeline: Pipeline, session_seconds: float) -> None:
        self._pipeline, self._ledger = pipeline, pipeline.ledger
        self._period = min(0.5, self._ledger.lease / 8)
        # Listed for as long as Kafka may still hand it calls.
        self._listed_ms = int((session_seconds + self._ledger.lease) * 1000)
        self._names = orjson.dumps(sorted(pipeline.toolbox.tools))
        self.unknown_outcomes = self.waiting_approvals = 0

    async def run(self) -> None:
        ticking: asyncio.Task[None] | None = None
        try:
            while True:
                await asyncio.sleep(self._period)
                self._tend()
                self._pipeline.gate.refresh_keys()
                self._pipeline.seats.forget_idle()
                # Not awaited: one shard that is down must not hold up the leases in the others.
                if ticking is None or ticking.done():
                    ticking = asyncio.create_task(self._try_tick())
        finally:
            if ticking:
                ticking.cancel()

    async def tick(self, patience: float = 0) -> None:
        ledger = self._ledger
        names = b"" if self._pipeline.waits.leaving else self._names
        _, *counts = await asyncio.gather(
            ledger.ask(ledger.shards[0], "enlist", names, patience, executor=ledger.id, ttl=self._listed_ms),
            *(ledger.ask(shard, "tick", patience=patience) for shard in ledger.shards),
        )
        self.unknown_outcomes, self.waiting_approvals = map(sum, zip(*counts, strict=True))

    async def _try_tick(self) -> None:
        with suppress(LedgerDown):
            await self.tick()

    def _tend(self) -> None:
        now = time.monotonic()
        for execution in self._pipeline.running.values():
            execution.watch()
            call = execution.call
            if now - call.renewed > self._ledger.lease / 4:
                call.renewed = now
                self._ledger.renew(call).add_done_callback(partial(_renewed, execution))


def _renewed(execution: Execution, reply: asyncio.Future[bytes]) -> None:
    if reply.exception():
        execution.call.renewed = 0  # at the next chance
    elif reply.result() == b"cancel":
        execution.cancel()
