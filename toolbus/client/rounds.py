"""The order within a round: reads run side by side, and a write runs alone."""

from collections import Counter
from contextlib import suppress
from typing import Any

import jiter

from .transport import Flight


class RoundOrder:
    """A write has waited for all before it, so only the last one and the reads since then matter."""

    def __init__(self) -> None:
        self._write: list[Flight] = []
        self._reads: set[Flight] = set()

    def ahead_of(self, reads: bool) -> list[Flight]:
        """The earlier calls that the next one has to wait for."""
        return [f for f in (self._write if reads else (*self._write, *self._reads)) if not f.outcome.done()]

    def add(self, flight: Flight) -> None:
        if flight.reads:
            self._reads.add(flight)
        else:
            self._write, self._reads = [flight], set()
        flight.outcome.add_done_callback(lambda _: self._forget(flight))

    def _forget(self, flight: Flight) -> None:
        self._reads.discard(flight)
        if flight in self._write:
            self._write = []


class Occurrences:
    """Numbers the same calls of a round, which is what tells a second one from a redelivered first."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, object]] = Counter()

    def next(self, tool: str, arguments: bytes) -> int:
        key = (tool, _gist(arguments))
        self._seen[key] += 1
        return self._seen[key] - 1


def _gist(arguments: bytes) -> object:
    """Equal wherever the executor's canonical form is. Being equal more often does no harm."""
    with suppress(ValueError):
        value = jiter.from_json(arguments.strip() or b"{}")
        return _frozen(jiter.from_json(value.encode() or b"{}") if isinstance(value, str) else value or {})
    return None


def _frozen(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((name, _frozen(item)) for name, item in value.items() if item is not None)
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
