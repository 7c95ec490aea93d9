"""The form in which executors and forwarders give their metrics."""

from dataclasses import dataclass
from typing import Any, Literal

# The upper bounds of the latency buckets, in seconds.
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(frozen=True)
class Family:
    name: str
    kind: Literal["counter", "gauge", "histogram"]  # a histogram is of seconds, and its values are rows
    description: str
    values: dict[tuple[str, ...], Any]
    labels: tuple[str, ...] = ()
