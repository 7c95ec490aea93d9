"""Where plain functions run."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from .seats import Seat


class Threads:
    """Seats bound their number: a thread that hangs keeps its call's seat.

    They wake one at a time, and each calls the next before it starts a job. That one gets the GIL once
    the job blocks. So no job waits behind another, yet quick ones share a thread and its warm caches.
    ThreadPoolExecutor wakes one for each job, and can count a busy thread as idle.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._idle: list[threading.Lock] = []  # each holds up a thread
        self._one_is_coming = self._closed = False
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
        while self._wake_one():
            pass

    def _summon(self) -> None:
        if self._jobs and not self._one_is_coming:
            self._one_is_coming = True
            try:
                if self._closed or not self._wake_one():
                    threading.Thread(target=self._work, name="toolbus", daemon=True).start()
            except RuntimeError:  # the system allows no more, so the first that is free takes the job
                self._one_is_coming = False

    def _wake_one(self) -> bool:
        try:
            self._idle.pop().release()
        except IndexError:
            return False
        return True

    def _work(self) -> None:
        pause = threading.Lock()
        while pause.acquire():
            self._one_is_coming = False  # before the look at the jobs, or one could be left behind
            self._drain()
            self._idle.append(pause)
            if self._closed:
                return
            self._summon()

    def _drain(self) -> None:
        with suppress(IndexError):
            while True:
                job = self._jobs.popleft()
                self._summon()
                job()
