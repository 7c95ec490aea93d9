"""Percentiles, spread, and figures beside their targets."""

import math
import operator
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

_COMPARE = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was measured."""
    if not values:
        raise ValueError("No call finished in the time measured. Measure for longer.")
    return sorted(values)[max(math.ceil(len(values) * percent / 100), 1) - 1]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __str__(self) -> str:
        return f"{number(self.median)} ({number(self.low)}-{number(self.high)})"


@dataclass(frozen=True)
class Figure:
    """One measured number, and its target if it has one."""

    name: str
    value: float
    unit: str
    must_be: Literal[">=", ">", "<=", "<"] | None = None
    target: float = 0
    detail: str = ""

    @property
    def met(self) -> bool | None:
        return None if self.must_be is None else bool(_COMPARE[self.must_be](self.value, self.target))


def number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
