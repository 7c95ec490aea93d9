"""Where plain functions run."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from threading import Lock, Thread
from typing import Any

from .seats import Seat

_IDLE_SECONDS = 30


class Threads:
    """Seats bound their number: a thread that hangs keeps its call's seat.

    While a job waits, some thread is on its way, and gets the GIL once the running job blocks. So no job
    waits behind another, yet quick ones share a thread and its warm caches. ThreadPoolExecutor wakes a
    thread for each job, and can count a busy one as idle.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        # A thread is known by the lock on which it waits for work.
        self._idle: list[Lock] = []
        self._coming: set[Lock] = set()
        self._busy: set[Lock] = set()
        self._closed = False
        self._loop = asyncio.get_running_loop()

    def run(self, seat: Seat | None, function: Callable[..., Any], *given: Any) -> asyncio.Future[Any]:
        """Cancelling the future leaves the thread running."""
        future = self._loop.create_future()
        context = copy_context()

        def deliver(value: Any, error: BaseException | None) -> None:
            if seat:
                seat.release()
            if future.done():
                return
            if error is None:
                future.set_result(value)
            else:
                # A future refuses StopIteration, and SystemExit would end the event loop.
                ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if ordinary else RuntimeError(f"it raised {error!r}"))

        def work() -> None:
            value = error = None
            try:
                value = context.run(function, *given)
            except BaseException as raised:
                error = raised
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(deliver, value, error)

        if seat:
            seat.holders += 1
        self._jobs.append(work)
        self._summon()
        return future

    def close(self) -> None:
        """Each thread ends once there is no job for it."""
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().release()

    def _summon(self) -> None:
        # Busy threads show that jobs block, and then one at a time would come too slowly.
        while len(self._coming) < min(len(self._jobs), len(self._busy) or 1):
            try:
                pause = self._idle.pop()
            except IndexError:
                self._coming.add(pause := Lock())
                try:
                    Thread(target=self._work, args=[pause], name="toolbus").start()
                except RuntimeError:  # the system allows no more, so the first that is free takes the job
                    self._coming.remove(pause)
                    return
            else:
                self._coming.add(pause)
                pause.release()

    def _work(self, pause: Lock) -> None:
        while pause.acquire(timeout=0 if self._closed else _IDLE_SECONDS) or not self._retire(pause):
            self._coming.discard(pause)  # before the look at the jobs, or one could be left behind
            self._busy.add(pause)
            self._drain()
            self._busy.remove(pause)
            self._idle.append(pause)
            self._summon()

    def _retire(self, pause: Lock) -> bool:
        try:
            self._idle.remove(pause)
        except ValueError:  # it is being summoned just now
            return not pause.acquire()
        return True

    def _drain(self) -> None:
        with suppress(IndexError):
            while True:
                job = self._jobs.popleft()
                self._summon()
                job()
