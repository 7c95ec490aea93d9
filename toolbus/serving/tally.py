"""An executor's own counts. They cost a call far less than the instruments of a metrics SDK."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import add

from toolbus_executor.observer import Observer
from toolbus_schemas.metrics import BOUNDS

# A count for each bound, a count for all above them, and the sum of the seconds.
Row = list[float]


def empty_row() -> Row:
    return [0] * (len(BOUNDS) + 2)


def added(*rows: Row) -> Row:
    total = empty_row()
    for row in rows:
        total = list(map(add, total, row, strict=True))
    return total


class Tally(Observer):
    def __init__(self) -> None:
        self.calls: defaultdict[tuple[str, str], Row] = defaultdict(empty_row)  # by tool and code
        self.ledger = empty_row()
        self.rejections: Counter[str] = Counter()
        self.restarts = 0

    def answered(self, tool: str, code: str, seconds: float) -> None:
        row = self.calls[tool, code]
        row[bisect_left(BOUNDS, seconds)] += 1
        row[-1] += seconds

    def rejected(self, reason: str) -> None:
        self.rejections[reason] += 1

    def ledger_answered(self, seconds: float) -> None:
        self.ledger[bisect_left(BOUNDS, seconds)] += 1
        self.ledger[-1] += seconds

    @staticmethod
    def of(tallies: Iterable[Tally]) -> Tally:
        """Their sum, which shares nothing with them."""
        total = Tally()
        for tally in tallies:
            for key, row in tally.calls.items():
                total.calls[key] = added(total.calls[key], row) if key in total.calls else row.copy()
            total.ledger = added(total.ledger, tally.ledger)
            total.rejections += tally.rejections
            total.restarts += tally.restarts
        return total
