"""The client for code that is not async: the same methods, run on a thread of its own."""

import asyncio
import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Concatenate, Self
from weakref import WeakSet

import uvloop

from toolbus.sessions import Session

from . import Client
from .desks import Approvals, Operator
from .renewal import Refresh
from .run import Run

_CLOSING_SECONDS = 1  # for callers to take the answers that closing gave them


class _Background:
    """An event loop on a thread, with an open client."""

    def __init__(self, client: Client) -> None:
        if threading.get_ident.__module__ != "_thread":
            raise RuntimeError("BlockingClient needs real threads, which gevent or eventlet has replaced.")
        self.client, self.pid = client, os.getpid()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._keep_running, name="toolbus-client", daemon=True)
        self._thread.start()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._open, self._guard = True, threading.Lock()
        try:
            self.wait_for(client.__aenter__)
        except BaseException:
            self.close()
            raise

    def wait_for[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        # A bare lock wakes a thread at a fraction of the cost of a concurrent future.
        done = threading.Lock()
        done.acquire()
        started: list[asyncio.Task[T]] = []

        def start() -> None:
            task = self._loop.create_task(work())
            started.append(task)
            self._tasks.add(task)
            task.add_done_callback(finish)

        def finish(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            done.release()

        if self.pid != os.getpid():
            raise RuntimeError("This run belongs to the process before the fork. Start one here.")
        with self._guard:
            if not self._open:
                raise RuntimeError("The client is closed.")
            self._loop.call_soon_threadsafe(start)  # in the caller's context, so its span is the parent
        try:
            done.acquire()
        except (
            BaseException
        ):  # Ctrl-C or a signal's timeout: calls that wait their turn must not go out later
            with self._guard:
                if self._open:
                    self._loop.call_soon_threadsafe(lambda: started[0].cancel())
            raise
        if started[0].cancelled():
            raise RuntimeError("The client was closed.")
        return started[0].result()

    def close(self, kind: type[BaseException] | None = None) -> None:
        with self._guard:
            self._open = False
        asyncio.run_coroutine_threadsafe(self._shut(kind), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _keep_running(self) -> None:
        while True:
            # From `refresh`, either stops the loop. The calling thread gets it as its task's error.
            with suppress(SystemExit, KeyboardInterrupt):
                return self._loop.run_forever()

    async def _shut(self, kind: type[BaseException] | None) -> None:
        await self.client.__aexit__(kind)  # which answers the calls in flight
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)


class _Blocking[T]:
    def __init__(self, background: _Background, target: T) -> None:
        self._background, self._target = background, target


def _blocking[**P, T](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Blocking[Any], P], T]:
    @functools.wraps(method)
    def blocking(self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._background.wait_for(lambda: _later(method, self._target, args, kwargs))

    return blocking


async def _later[T](
    method: Callable[..., Coroutine[Any, Any, T]], target: object, args: Any, kwargs: Any
) -> T:
    """Makes a wrong argument the task's error, which the calling thread then gets."""
    return await method(target, *args, **kwargs)


class BlockingRun(_Blocking[Run]):
    call = _blocking(Run.call)
    call_all = _blocking(Run.call_all)
    dispatch = _blocking(Run.dispatch)
    tools = _blocking(Run.tools)
    catalog = _blocking(Run.catalog)
    result = _blocking(Run.result)
    cancel = _blocking(Run.cancel)
    resume = _blocking(Run.resume)

    @property
    def id(self) -> str:
        return self._target.id

    @property
    def session(self) -> Session:
        return self._target.session


class BlockingApprovals(_Blocking[Approvals]):
    list = _blocking(Approvals.list)
    get = _blocking(Approvals.get)
    decide = _blocking(Approvals.decide)


class BlockingOperator(_Blocking[Operator]):
    unknown = _blocking(Operator.unknown)
    settle = _blocking(Operator.settle)
    switches = _blocking(Operator.switches)
    disable = _blocking(Operator.disable)
    enable = _blocking(Operator.enable)


class BlockingClient:
    """Share one between threads. It connects on first use, and again in a forked worker."""

    def __init__(self, service: str | None = None, **settings: Any) -> None:
        self._unopened = Client(service, **settings)  # so that a wrong setting fails here
        self.service = self._unopened.service
        self._background: _Background | None = None
        self._lock = threading.Lock()
        _CLIENTS.add(self)

    def __enter__(self) -> Self:
        self._opened()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(kind)

    def run(self, session: Session, *, id: str | None = None, refresh: Refresh | None = None) -> BlockingRun:
        background = self._opened()
        return BlockingRun(background, background.client.run(session, id=id, refresh=refresh))

    def approvals(self, session: Session) -> BlockingApprovals:
        background = self._opened()
        return BlockingApprovals(background, background.client.approvals(session))

    def operator(self, session: Session) -> BlockingOperator:
        background = self._opened()
        return BlockingOperator(background, background.client.operator(session))

    def close(self) -> None:
        self._close(None)

    def _close(self, kind: type[BaseException] | None) -> None:
        atexit.unregister(self._at_exit)
        with self._lock:
            background, self._background = self._background, None
        if background:
            background.close(kind)

    def _at_exit(self) -> None:
        """Calls that are queued still go out, unless Ctrl-C has ended the program."""
        interactive = hasattr(sys, "ps1")
        self._close(None if interactive else getattr(sys, "last_type", None))

    def _opened(self) -> _Background:
        with self._lock:
            if self._background is None:
                self._background = _Background(self._unopened._anew())
                atexit.register(self._at_exit)
            return self._background


_CLIENTS: WeakSet[BlockingClient] = WeakSet()
_INHERITED: list[_Background | None] = []  # never collected, which would close the parent's connections


def _after_fork() -> None:
    for client in _CLIENTS:
        _INHERITED.append(client._background)
        # A thread that held the lock did not come along.
        client._background, client._lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
