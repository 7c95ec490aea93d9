"""What each executor process last said of itself, and what that means for the probes.

Reports come from a process's event loop, and are read on other threads. So a blocked loop shows as silence.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from toolbus_executor.worker import Status

from .tally import Tally

REPORT_SECONDS = 0.5
_UNREADY_SECONDS = 5

Phase = Literal["starting", "serving", "draining"]


@dataclass(frozen=True)
class Report:
    phase: Phase = "starting"
    status: Status | None = None  # only once it has started
    tally: Tally = field(default_factory=Tally)


class Board:
    def __init__(
        self, processes: int, stall_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.draining = False
        self._stall_seconds, self._clock = stall_seconds, clock
        self._latest = [(Report(), clock())] * processes
        self._departed = Tally()  # so that no counter falls when a process is replaced
        self._lock = threading.Lock()

    def post(self, process: int, report: Report) -> None:
        with self._lock:
            self._latest[process] = (report, self._clock())

    def ended(self, process: int, replaced: bool) -> None:
        with self._lock:
            self._departed = Tally.of([self._departed, self._latest[process][0].tally])
            self._departed.restarts += replaced
            self._latest[process] = (Report(), self._clock())

    def tally(self) -> Tally:
        with self._lock:
            tallies = [self._departed, *(report.tally for report, _ in self._latest)]
        return Tally.of(tallies)

    def statuses(self) -> list[Status]:
        return [report.status for report, _ in self._latest if report.status]

    def not_live(self) -> list[str]:
        """What only a restart will mend. An outage of Kafka or Redis is not that."""
        return [] if self.draining else self._each(_stalled, self._stall_seconds)

    def not_ready(self) -> list[str]:
        limit = min(self._stall_seconds, _UNREADY_SECONDS)
        return ["draining"] if self.draining else self._each(_unready, limit)

    def _each(self, problem: Callable[[Report, float, float], str | None], limit: float) -> list[str]:
        found = [problem(report, self._clock() - posted, limit) for report, posted in self._latest]
        return [f"process {number}: {text}" for number, text in enumerate(found, 1) if text]


def _stalled(report: Report, silence: float, limit: float) -> str | None:
    if report.phase != "serving" or report.status is None:
        return None
    if silence > limit + REPORT_SECONDS:
        return f"the event loop has been blocked for {silence:.0f} s"
    return "the Kafka consumer is stuck" if report.status.stuck else None


def _unready(report: Report, silence: float, limit: float) -> str | None:
    if report.phase != "serving" or report.status is None:
        return report.phase
    if report.status.refused:
        return "Kafka refuses the credentials"
    return _stalled(report, silence, limit) or (None if report.status.ready else "Redis does not answer")
