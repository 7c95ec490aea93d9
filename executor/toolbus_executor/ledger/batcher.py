"""Sends a shard's operations to Redis in batches: whatever piled up while the last one was away."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(slots=True)
class _Operation:
    fields: dict[str, Any]
    body: bytes
    request: bytes
    give_up: float
    reply: asyncio.Future[Any]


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
        self.queue.append(_Operation(fields, body, request, give_up, reply))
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

    def _take(self) -> tuple[list[_Operation], list[bytes]]:
        batch: list[_Operation] = []
        arguments = [b""]
        size = 0
        while self.queue and len(batch) < _MAX_OPERATIONS and size < _MAX_BYTES:
            operation = self.queue.popleft()
            fields, body, request = operation.fields, operation.body, operation.request
            batch.append(operation)
            if body:
                arguments.append(body)
                fields["body"] = len(arguments)
            if request:
                arguments.append(request)
                fields["request"] = len(arguments)
            size += len(body) + len(request)
        ops = [operation.fields for operation in batch]
        arguments[0] = orjson.dumps({"lease": self._lease, "warm": self._warm, "ops": ops})
        return batch, arguments

    async def _send(self, batch: list[_Operation], arguments: list[bytes]) -> None:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                replies = await self._store.run(
                    self._prefix, arguments, any(op.request or op.fields["op"] in _CONFIRMED for op in batch)
                )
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
        for operation, reply in zip(batch, replies, strict=True):
            if operation.reply.done():
                continue
            if type(reply) is list and reply and reply[0] == b"error":
                log.error("The ledger failed to %s: %s", operation.fields["op"], reply[1].decode())
                operation.reply.set_exception(LedgerDown())
            else:
                operation.reply.set_result(reply)

    def _requeue(self, batch: list[_Operation]) -> None:
        now = self._clock()
        waiting = [operation for operation in (*batch, *self.queue) if not operation.reply.done()]
        self.queue.clear()
        for operation in waiting:
            if now >= operation.give_up:
                operation.reply.set_exception(LedgerDown())
            else:
                self.queue.append(operation)
