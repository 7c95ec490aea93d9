"""Sends a shard's operations to Redis in batches: whatever piled up while the last one was away."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import orjson

from .store import FAILURES, TIMEOUT_SECONDS, Store

log = logging.getLogger("toolbus")

_MAX_OPERATIONS = 128  # so that the executor works on one batch while Redis works on the next
# With this many finishes waiting, a second batch goes, which keeps Redis busy while the executor is.
_SECOND_BATCH_FROM = 32
_MAX_BYTES = 2_000_000
READ_RETENTION_MS = 60_000  # after the deadline, past which a second delivery runs nothing anyway


class LedgerDown(Exception):
    """Redis did not answer in time. The operation may have happened all the same."""


# What `submit` is given, and the reply.
_Operation = tuple[tuple[Any, ...], tuple[bytes, ...], float, bool, asyncio.Future[Any]]


class Batcher:
    def __init__(
        self,
        store: Store,
        prefix: str,
        lease: float,
        clock: Callable[[], float],
        timed: Callable[[float], None],
    ) -> None:
        self.failing = False
        self._told: set[type] = set()  # the kinds of error that were logged in this outage
        # Claims keep their order. A finish may overtake anything: the script fences it.
        self._in_order: deque[_Operation] = deque()
        self._finishes: deque[_Operation] = deque()
        self._store, self._prefix, self._clock, self._timed = store, prefix, clock, timed
        self._lease = int(lease * 1000)
        self._warm = False  # whether this process has used the ledger before
        self._loop = asyncio.get_running_loop()
        self._wake, self._wake_second = asyncio.Event(), asyncio.Event()
        self._tasks = [asyncio.create_task(self._send_all()), asyncio.create_task(self._send_finishes())]

    def waiting(self) -> int:
        return len(self._in_order) + len(self._finishes)

    def submit(
        self, row: tuple[Any, ...], strings: tuple[bytes, ...], give_up: float, confirm: bool
    ) -> asyncio.Future[Any]:
        """An operation, as main.lua reads it. With `confirm`, only the rightful primary may answer.

        It is tried at least once, and again until `give_up`: each is safe to repeat.
        """
        reply = self._loop.create_future()
        self._enqueue((row, strings, give_up, confirm, reply))
        return reply

    async def close(self) -> None:
        # redis-py can swallow a cancellation.
        while going := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(going, timeout=0.1)

    def _enqueue(self, operation: _Operation) -> None:
        queue = self._finishes if operation[0][0] == "finish" else self._in_order
        if not queue:
            self._wake.set()
        queue.append(operation)
        if len(self._finishes) == _SECOND_BATCH_FROM:
            self._wake_second.set()

    async def _send_all(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self.waiting():
                await self._send(*self._take(self._finishes, self._in_order))

    async def _send_finishes(self) -> None:
        while True:
            await self._wake_second.wait()
            self._wake_second.clear()
            # One sender is enough to find out that Redis is back.
            while len(self._finishes) >= _SECOND_BATCH_FROM and not self.failing:
                await self._send(*self._take(self._finishes))

    def _take(self, *queues: deque[_Operation]) -> tuple[list[_Operation], list[bytes], bool]:
        """A batch, the script's arguments, and whether the primary has to be confirmed."""
        batch: list[_Operation] = []
        rows: list[Any] = []
        arguments, size, confirm = [b""], 0, False
        for queue in queues:
            while queue and len(batch) < _MAX_OPERATIONS and size < _MAX_BYTES:
                operation = queue.popleft()
                batch.append(operation)
                rows += operation[0]
                confirm |= operation[3]
                for string in operation[1]:
                    arguments.append(string)
                    size += len(string)
        terms = {"lease": self._lease, "warm": self._warm, "read_retention": READ_RETENTION_MS}
        arguments[0] = orjson.dumps(terms | {"rows": rows})
        return batch, arguments, confirm

    async def _send(self, batch: list[_Operation], arguments: list[bytes], confirm: bool) -> None:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                replies = await self._store.run(self._prefix, arguments, confirm)
        except Exception as error:
            if type(error) not in self._told:
                self._told.add(type(error))
                cause = str(error) or "no answer"
                unexpected = not isinstance(error, FAILURES)
                log.warning("Redis is unavailable, so calls wait: %s", cause, exc_info=unexpected)
            self.failing = True
            self._requeue(batch)
            await self._store.recover()
            await asyncio.sleep(0.1)
            return
        if self.failing:
            log.info("Redis is back.")
            self._told.clear()
        self.failing, self._warm = False, True
        self._timed(time.perf_counter() - started)
        for (row, _, _, _, waiter), reply in zip(batch, replies, strict=True):
            if waiter.done():
                continue
            if type(reply) is list and reply and reply[0] == b"error":
                log.error("The ledger failed to %s: %s", row[0], reply[1].decode())
                waiter.set_exception(LedgerDown())
            else:
                waiter.set_result(reply)

    def _requeue(self, batch: list[_Operation]) -> None:
        now, waiting = self._clock(), [*batch, *self._in_order, *self._finishes]
        self._in_order.clear()
        self._finishes.clear()
        for operation in waiting:
            _, _, give_up, _, waiter = operation
            if waiter.done():
                continue
            if now >= give_up:
                waiter.set_exception(LedgerDown())
            else:
                self._enqueue(operation)
