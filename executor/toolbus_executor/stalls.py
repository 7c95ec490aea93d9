"""Names the handler that blocks the event loop."""

import asyncio
import logging
import math
import sys
import threading
import time
from collections.abc import Mapping
from types import CodeType
from typing import NamedTuple

WARN_EVERY_SECONDS = 60.0

log = logging.getLogger("toolbus")


class _Place(NamedTuple):
    tool: str
    file: str
    line: int


class StallWatch:
    """A timer on the loop marks the time; a thread looks at the loop's stack when that mark grows old."""

    def __init__(self, names: Mapping[CodeType, str], threshold: float = 0.25) -> None:
        self._names = names
        self._threshold = threshold
        self._tick = threshold / 4
        self._beat_due = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = threading.Event()
        self._warned_at: dict[str, float] = {}

    def start(self) -> None:
        """Call on the loop to be watched."""
        self.stop()
        self._stopped = threading.Event()
        self._beat()
        threading.Thread(
            target=self._watch,
            args=(threading.get_ident(), self._stopped),
            name="toolbus-stalls",
            daemon=True,
        ).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._timer is not None:
            self._timer.cancel()

    def _beat(self) -> None:
        self._beat_due = time.monotonic() + self._tick
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._beat)

    def _watch(self, loop_thread: int, stopped: threading.Event) -> None:
        suspect: str | None = None
        looked_at = time.monotonic()
        while not stopped.wait(self._tick):
            now = time.monotonic()
            late = now - self._beat_due
            place = self._running_handler(loop_thread) if late > 0 else None
            # A loop that is merely busy shows some handler by chance, so one must be seen twice in a row.
            # Native code that held the GIL allows just one look, as it returns.
            held_gil = now - looked_at > self._threshold
            if place and late >= self._threshold and (place.tool == suspect or held_gil):
                self._warn(place, late, now)
            suspect, looked_at = place.tool if place else None, now

    def _running_handler(self, loop_thread: int) -> _Place | None:
        frame = sys._current_frames().get(loop_thread)
        while frame is not None:
            if (tool := self._names.get(frame.f_code)) is not None:
                return _Place(tool, frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return None

    def _warn(self, place: _Place, blocked: float, now: float) -> None:
        if now - self._warned_at.get(place.tool, -math.inf) < WARN_EVERY_SECONDS:
            return
        self._warned_at[place.tool] = now
        log.warning(
            "Tool %s has blocked the event loop for %.2f s at %s:%s, which holds up every other call. "
            "Await that work, or make the handler a plain def so that it runs in a thread.",
            place.tool,
            blocked,
            place.file,
            place.line,
            extra={"tool": place.tool},
        )
