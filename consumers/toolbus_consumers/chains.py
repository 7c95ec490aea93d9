"""How the batches of one chain fit together. Memory grows only with the holes, up to a cap."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from toolbus_consumers.batches import Seal
from toolbus_consumers.findings import Finding, Kind, numbers

MAX_SPANS = 4096


@dataclass(frozen=True)
class Span:
    """Batches that follow one another: events `start` up to, but without, `end`."""

    start: int
    end: int
    previous: bytes
    tip: bytes
    where: str
    batches: int = 1

    @staticmethod
    def of(seal: Seal, where: str) -> Span:
        # A clean stop takes up one number, so that a last batch without events has a place too.
        return Span(seal.head["first"], seal.end + seal.head["last"], seal.head["previous"], seal.hash, where)


@dataclass(frozen=True)
class ChainReport:
    chain: str
    fleet: str
    first: int  # the events from `first` up to, but without, `end` were checked
    end: int
    signed_until: int  # Unix milliseconds
    closed: bool  # its executor stopped cleanly, so nothing can be missing from the end
    intact: bool

    def __str__(self) -> str:
        events = numbers(self.first, self.end - 1) if self.end > self.first else "no events"
        parts = [f"{events} {'proven' if self.intact else 'checked, DAMAGED'}"]
        if self.first:
            parts.append("earlier ones not here")
        parts.append("closed" if self.closed else "open, so a missing end would not show")
        return "; ".join(parts)


def removed(chain: str, start: int, end: int, where: str) -> Finding:
    return Finding(Kind.REMOVED, where, "missing before this batch", chain, start, end - 1)


def broken_link(chain: str, number: int, where: str) -> Finding:
    detail = "this batch is signed, but belongs to another history than one before it"
    return Finding(Kind.BROKEN_LINK, where, detail, chain, number, number)


def at_retention_edge(batches_before: int) -> bool:
    """Whether a hole may be retention's doing, in a partition whose oldest records are deleted.

    A lone batch before the hole may be a late copy of a deleted one, so the chain counts from after it.
    """
    return batches_before <= 1


class ChainState:
    def __init__(self, seal: Seal) -> None:
        self.id, self._fleet = seal.head["chain"], seal.head["fleet"]
        self.cut = False  # retention has deleted records of its partition
        self.intact = True
        self._spans: list[Span] = []
        self._late: list[Span] = []  # first seen after later batches
        self._reached: dict[object, int] = {}
        self._closed = False
        self._time = 0

    def add(self, seal: Seal, where: str, source: object) -> list[Finding]:
        """Order counts only within one `source`: a partition, or a file."""
        span = Span.of(seal, where)
        self._closed |= seal.head["last"]
        self._time = max(self._time, seal.head["time"])
        in_order = span.start >= self._reached.get(source, 0)
        if in_order:
            self._reached[source] = span.end
        elif self.covers(span.start, span.end):
            return []
        spans = self._spans if in_order else self._late
        findings = self._insert(spans, span)
        if len(spans) > MAX_SPANS:
            # Give up on the oldest hole being filled.
            if in_order:
                findings += self._missing(spans[0].end, spans[1].start, spans[1].where)
                spans[:2] = [_joined(spans[0], spans[1])]
            else:
                del spans[0]
        return findings

    def covers(self, start: int, end: int) -> bool:
        index = bisect_right(self._spans, start, key=lambda span: span.start)
        return index > 0 and self._spans[index - 1].end >= end

    def conclude(self, whole: bool) -> tuple[ChainReport, list[Finding]]:
        """The holes that are left. With `whole`, a missing start is one, unless retention explains it."""
        spans = self._spans
        if self.cut and len(spans) > 1 and at_retention_edge(spans[0].batches):
            spans = spans[1:]
        first = spans[0].start
        if not self.cut:
            first = 0 if whole else next((s.start for s in self._late if s.start < first <= s.end), first)
        findings: list[Finding] = []
        end = first
        for span in spans:
            findings += self._missing(end, span.start, span.where)
            end = span.end
        intact = self.intact and not findings
        report = ChainReport(
            self.id, self._fleet, first, end - self._closed, self._time, self._closed, intact
        )
        return report, findings

    def _insert(self, spans: list[Span], new: Span) -> list[Finding]:
        low = bisect_left(spans, new.start, key=lambda span: span.end)
        high = bisect_right(spans, new.end, key=lambda span: span.start)
        findings = []
        for old in spans[low:high]:
            left, right = (old, new) if old.start <= new.start else (new, old)
            if left.end == right.start < right.end and left.tip != right.previous:
                findings.append(broken_link(self.id, right.start, right.where))
            new = _joined(left, right)
        spans[low:high] = [new]
        return findings

    def _missing(self, start: int, end: int, where: str) -> Iterator[Finding]:
        for late in self._late[bisect_right(self._late, start, key=lambda span: span.end) :]:
            if late.start >= end or start >= end:
                break
            if start < late.start:
                yield removed(self.id, start, late.start, where)
            first, start = max(start, late.start), min(end, late.end)
            yield Finding(Kind.REORDERED, late.where, "found after later events", self.id, first, start - 1)
        if start < end:
            yield removed(self.id, start, end, where)


def _joined(left: Span, right: Span) -> Span:
    if right.end <= left.end and right.previous != left.tip:
        return left
    return replace(left, end=right.end, tip=right.tip, batches=left.batches + right.batches)
