"""Calls that wait for a lock or for another call. One asks the ledger at a time, and the rest line up."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from .ledger import Verdict

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
# Each turn of another executor leaves a lock free for up to a pause, so short waits get none.
_STARVING_SECONDS = 0.5
_POLLS_A_SECOND = 1000  # of all that sleep


class Leaving(Exception):
    """This executor has left its group, so whoever has the partition now will answer the call."""


class Waits:
    def __init__(self) -> None:
        self.leaving = False
        self._lines: dict[tuple[str, bool], OrderedDict[asyncio.Event, None]] = {}
        self._listeners: dict[str, set[asyncio.Event]] = {}  # by the id of a record or a lock

    def anyone(self) -> bool:
        return bool(self._listeners)

    async def until_changed(
        self, own: str, on: str, ask: Callable[[bool], Awaitable[Verdict]], seconds: float
    ) -> Verdict:
        """Ask until the verdict is no longer to wait for `on`. `own` is the record of the call that waits.

        It asks out of turn after `seconds`, or when its own record changes. Only a call that waits for that
        record can take over a lapsed lease, which is what the others wait for, so it has a line of its own.
        `ask` is told whether the call has been in front for long.
        """
        woken, pause = asyncio.Event(), _FIRST_PAUSE
        with self._in_line(line := (on, on == own), woken) as in_front:
            if not in_front:
                with self._listening(woken, own):
                    await _pause(woken, seconds)
            starves_at = time.monotonic() + _STARVING_SECONDS
            with self._listening(woken, own, on):
                while not self.leaving:
                    await _pause(woken, pause)
                    verdict = await ask(time.monotonic() >= starves_at)
                    if verdict.seen and verdict.seen.id == on and verdict.seen.state != "running":
                        for other in self._lines.pop(line, ()):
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
    def _in_line(self, key: tuple[str, bool], woken: asyncio.Event) -> Iterator[bool]:
        """Gives whether it is in front. If not, it is woken when it is."""
        line = self._lines.setdefault(key, OrderedDict())
        line[woken] = None
        try:
            yield len(line) == 1
        finally:
            del line[woken]
            if line:
                next(iter(line)).set()
            elif self._lines.get(key) is line:
                del self._lines[key]


async def _pause(woken: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await woken.wait()
    woken.clear()
