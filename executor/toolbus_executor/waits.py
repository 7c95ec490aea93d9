"""Calls that wait for a lock or for another call. One asks the ledger at a time, and the rest line up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from itertools import product

from .ledger import Verdict

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Leaving(Exception):
    """This executor has left its group, so whoever has the partition now will answer the call."""


class _Line:
    def __init__(self) -> None:
        self.front = asyncio.Lock()
        self.woken = asyncio.Event()
        self.length = 0


class Waits:
    def __init__(self) -> None:
        self.leaving = False
        self._lines: dict[tuple[str, bool], _Line] = {}
        self._sleepers: dict[str, set[asyncio.Event]] = {}

    def anyone(self) -> bool:
        return bool(self._lines or self._sleepers)

    async def until_changed(
        self, on: str, own: bool, ask: Callable[[], Awaitable[Verdict]], seconds: float
    ) -> Verdict:
        """Ask until the verdict is no longer to wait for `on`. After `seconds` in line, ask out of turn.

        Only a call that waits for its `own` record can take over a lapsed lease, which is what the others
        wait for. So it never stands behind them.
        """
        async with self._in_line((on, own), seconds) as line:
            pause = _FIRST_PAUSE
            while True:
                if self.leaving:
                    raise Leaving
                await _pause(line.woken, pause)
                line.woken.clear()
                verdict = await ask()
                if verdict.kind != "wait" or verdict.detail != on:
                    return verdict
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def sleep(self, on: str, seconds: float) -> None:
        """For so long, or until this executor changes that call."""
        sleepers, woken = self._sleepers.setdefault(on, set()), asyncio.Event()
        sleepers.add(woken)
        try:
            await _pause(woken, seconds)
        finally:
            sleepers.remove(woken)
            if not sleepers:
                del self._sleepers[on]

    def wake(self, *names: str) -> None:
        for name in names:
            for woken in self._sleepers.get(name, ()):
                woken.set()
        for key in product(names, (False, True)):
            if line := self._lines.get(key):
                line.woken.set()

    @asynccontextmanager
    async def _in_line(self, on: tuple[str, bool], seconds: float) -> AsyncIterator[_Line]:
        line = self._lines.setdefault(on, _Line())
        line.length += 1
        in_front = False
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(seconds, 0)):
                    in_front = await line.front.acquire()
            yield line
        finally:
            if in_front:
                line.front.release()
            line.length -= 1
            if not line.length:
                del self._lines[on]


async def _pause(woken: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await woken.wait()
