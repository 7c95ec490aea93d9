"""Calls that wait for a lock or for another call. One asks the ledger at a time, and the rest line up."""

import asyncio
import time
from bisect import bisect_left, insort
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter

from .ledger import Verdict

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
_POLLS_A_SECOND = 1000  # of all that sleep

_Line = list[tuple[float, asyncio.Event]]
_age = itemgetter(0)


class Leaving(Exception):
    """This executor has left its group, so whoever has the partition now will answer the call."""


class Waits:
    def __init__(self) -> None:
        self.leaving = False
        self._lines: dict[tuple[str, bool], _Line] = {}
        self._listeners: dict[str, set[asyncio.Event]] = {}  # by the id of a record or a lock

    def anyone(self) -> bool:
        return bool(self._listeners)

    async def until_changed(
        self,
        own: tuple[str, ...],
        on: str,
        ask: Callable[[], Awaitable[Verdict]],
        arrived: float,
        seconds: float,
    ) -> Verdict:
        """Ask until the verdict is no longer to wait for `on`. `own` starts with the record of the waiter.

        It asks out of turn after `seconds`, or when one of `own` changes. Only a call that waits for its
        record can take over a lapsed lease, which is what the others wait for, so it has a line of its own.
        """
        woken, pause, ends = asyncio.Event(), _FIRST_PAUSE, time.monotonic() + seconds
        key = (on, on == own[0])
        with self._in_line(key, arrived, woken) as line, self._listening(woken, *own):
            while not self.leaving:
                if line[0][1] is not woken:
                    await _pause(woken, ends - time.monotonic())
                with self._listening(woken, *{on} - {*own}):
                    await _pause(woken, pause)
                    if self.leaving:
                        break
                    verdict = await ask()
                if verdict.seen and verdict.seen.id == on and verdict.seen.state != "running":
                    for _, other in self._lines.pop(key, ()):
                        other.set()  # that call has ended, which answers them all
                if verdict.kind != "wait" or verdict.detail != on:
                    return verdict
                pause = min(2 * pause, _LONGEST_PAUSE)
        raise Leaving

    async def sleep(self, on: str, seconds: float) -> None:
        """For so long, or until this executor changes that call."""
        with self._listening(woken := asyncio.Event(), on):
            await _pause(woken, seconds)

    def longest_sleep(self) -> float:
        """Between two looks at a call that another executor may change."""
        return min(max(0.25, len(self._listeners) / _POLLS_A_SECOND), 2)

    def wake(self, *names: str) -> None:
        for name in names:
            for woken in self._listeners.get(name, ()):
                woken.set()

    @contextmanager
    def _listening(self, woken: asyncio.Event, *names: str) -> Iterator[None]:
        for name in names:
            self._listeners.setdefault(name, set()).add(woken)
        try:
            yield
        finally:
            for name in set(names):
                self._listeners[name].remove(woken)
                if not self._listeners[name]:
                    del self._listeners[name]

    @contextmanager
    def _in_line(self, key: tuple[str, bool], arrived: float, woken: asyncio.Event) -> Iterator[_Line]:
        """By age, so a call keeps its place as it goes from lock to lock. It is woken when it is in front."""
        line = self._lines.setdefault(key, [])
        insort(line, place := (arrived, woken), key=_age)
        try:
            yield line
        finally:
            del line[line.index(place, bisect_left(line, arrived, key=_age))]
            if line:
                line[0][1].set()
            elif self._lines.get(key) is line:
                del self._lines[key]


async def _pause(woken: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await woken.wait()
    woken.clear()
