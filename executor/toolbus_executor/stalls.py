"""Names the handler that blocks the event loop."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

WARN_EVERY_SECONDS = 60.0

log = logging.getLogger("toolbus")


class StallWatch:
    """A timer on the loop marks the time; a thread asks which task is running when that mark grows old.

    It never reads the loop's stack, since walking another thread's frames can crash the interpreter.
    """

    def __init__(self, tool_in: Callable[[asyncio.Task[Any]], str | None], threshold: float = 0.25) -> None:
        self._tool_in = tool_in
        self._threshold = threshold
        self._tick = threshold / 4
        self._loop = asyncio.get_running_loop()
        self._stopped = threading.Event()
        self._warned_at: dict[str, float] = {}
        self._beat()
        threading.Thread(target=self._watch, name="toolbus-stalls", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._timer.cancel()

    def _beat(self) -> None:
        self._beat_due = time.monotonic() + self._tick
        self._timer = self._loop.call_later(self._tick, self._beat)

    def _watch(self) -> None:
        suspect: str | None = None
        looked_at = time.monotonic()
        while not self._stopped.wait(self._tick):
            now = time.monotonic()
            late = now - self._beat_due
            task = asyncio.current_task(self._loop) if late > self._tick else None
            tool = self._tool_in(task) if task else None
            # A loop that is merely busy shows some handler by chance, so one must be seen twice in a row.
            # Native code that held the GIL allows just one look, as it returns.
            held_gil = now - looked_at > self._threshold
            if tool and late >= self._threshold and (tool == suspect or held_gil):
                self._warn(tool, late, now)
            suspect, looked_at = tool, now

    def _warn(self, tool: str, blocked: float, now: float) -> None:
        if now - self._warned_at.get(tool, -math.inf) < WARN_EVERY_SECONDS:
            return
        self._warned_at[tool] = now
        log.warning(
            "Tool %s has blocked the event loop for %.2f s, which holds up every other call. "
            "Await that work, or make the handler a plain def so that it runs in a thread.",
            tool,
            blocked,
            extra={"tool": tool},
        )
