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

_MAX_OPERATIONS = 64  # so that the executor works on one batch while Redis works on the next
_MAX_BYTES = 2_000_000
# Like the start of a write, these must not be answered by a primary that has been deposed.
_CONFIRMED = {"tick", "ask_after", "look", "decide", "settle", "switch"}


class LedgerDown(Exception):
    """Redis did not answer in time. The operation may have happened all the same."""


# Its fields, its body and request, when to give it up, and its reply.
_Operation = tuple[dict[str, Any], bytes, bytes, float, asyncio.Future[Any]]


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
        self.queue: deque[_Operation] = deque()
        self._store, self._prefix, self._clock, self._timed = store, prefix, clock, timed
        self._lease = int(lease * 1000)
        self._warm = False  # whether this process has used the ledger before
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._send_all())

    def submit(
        self, fields: dict[str, Any], give_up: float, body: bytes = b"", request: bytes = b""
    ) -> asyncio.Future[Any]:
        """The operation is tried at least once, and again until `give_up`: each is safe to repeat."""
        reply = self._loop.create_future()
        if not self.queue:
            self._wake.set()
        self.queue.append((fields, body, request, give_up, reply))
        return reply

    async def close(self) -> None:
        # redis-py can swallow a cancellation.
        while not self._task.done():
            self._task.cancel()
            await asyncio.wait([self._task], timeout=0.1)

    async def _send_all(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self.queue:
                await self._send(*self._take())

    def _take(self) -> tuple[list[_Operation], list[bytes], bool]:
        """A batch, the script's arguments, and whether the primary has to be confirmed."""
        batch: list[_Operation] = []
        arguments, size, confirm = [b""], 0, False
        for _ in range(min(len(self.queue), _MAX_OPERATIONS)):
            fields, body, request, _, _ = operation = self.queue.popleft()
            batch.append(operation)
            if request or fields["op"] in _CONFIRMED:
                confirm = True
            if body:
                arguments.append(body)
                fields["body"], size = len(arguments), size + len(body)
            if request:
                arguments.append(request)
                fields["request"], size = len(arguments), size + len(request)
            if size > _MAX_BYTES:
                break
        ops = [operation[0] for operation in batch]
        arguments[0] = orjson.dumps({"lease": self._lease, "warm": self._warm, "ops": ops})
        return batch, arguments, confirm

    async def _send(self, batch: list[_Operation], arguments: list[bytes], confirm: bool) -> None:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                replies = await self._store.run(self._prefix, arguments, confirm)
        except Exception as error:
            if not self.failing:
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
        self.failing, self._warm = False, True
        self._timed(time.perf_counter() - started)
        for (fields, _, _, _, waiter), reply in zip(batch, replies, strict=True):
            if waiter.done():
                continue
            if type(reply) is list and reply and reply[0] == b"error":
                log.error("The ledger failed to %s: %s", fields["op"], reply[1].decode())
                waiter.set_exception(LedgerDown())
            else:
                waiter.set_result(reply)

    def _requeue(self, batch: list[_Operation]) -> None:
        now, waiting = self._clock(), [*batch, *self.queue]
        self.queue.clear()
        for operation in waiting:
            *_, give_up, waiter = operation
            if waiter.done():
                continue
            if now >= give_up:
                waiter.set_exception(LedgerDown())
            else:
                self.queue.append(operation)
