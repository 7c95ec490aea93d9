"""Which records of a partition are finished, and how a commit says so. No I/O."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

MAX_METADATA = 4096
# "tb1:OFFSET:" and then "GAP+LENGTH" for each finished range, counted from the end of the one before.
_METADATA = re.compile(r"tb1:([0-9a-f]{1,15}):((?:[0-9a-f]{1,15}\+[0-9a-f]{1,15},)+)")

Range = tuple[int, int]  # from the first offset, up to but without the second


class Checkpoint(NamedTuple):
    """What is committed: the end of the finished prefix, and the ranges finished beyond it."""

    offset: int = 0
    metadata: str = ""

    @classmethod
    def of(cls, offset: int, ranges: list[Range], limit: int = MAX_METADATA) -> Checkpoint:
        """If not all ranges fit, the shortest are left out. Their records are only delivered again."""
        while ranges:
            steps = pairwise([(offset, offset), *ranges])
            text = f"tb1:{offset:x}:" + "".join(f"{a - end:x}+{b - a:x}," for (_, end), (a, b) in steps)
            if len(text) <= limit:
                return cls(offset, text)
            longest = sorted(ranges, key=lambda span: span[0] - span[1])
            ranges = sorted(longest[: int(len(ranges) * 0.9 * limit / len(text))])
        return cls(offset)

    def ranges(self) -> list[Range]:
        """None if the metadata is another program's, or was left from before an operator moved the offset."""
        match = _METADATA.fullmatch(self.metadata)
        if match is None or int(match[1], 16) != self.offset:
            return []
        ranges, end = [], self.offset
        for step in match[2].split(",")[:-1]:
            gap, length = (int(number, 16) for number in step.split("+"))
            ranges.append((end + gap, end := end + gap + length))
        return ranges


class Progress:
    """Remembers only the unfinished offsets: whatever else was handed out is finished."""

    __slots__ = ("_ahead", "_next", "unfinished")

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Discard an offset from this set to finish it.
        self.unfinished: set[int] = set()
        self._next = checkpoint.offset
        # Ranges past `_next` that need no work, in order and never touching.
        self._ahead: list[Range] = []
        self.skip(checkpoint.ranges())

    def skip(self, ranges: Iterable[Range]) -> None:
        """Count as finished these ranges, which were not handed out here."""
        merged: list[Range] = []
        for start, end in sorted([*self._ahead, *ranges]):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        self._ahead = merged
        self._advance(self._next)

    def wanted(self, offset: int) -> int:
        """The first offset from this one on that is still to be handed out."""
        index = bisect_right(self._ahead, offset, key=lambda span: span[0])
        return max(offset, self._next, self._ahead[index - 1][1] if index else 0)

    def admit(self, offsets: list[int]) -> list[int]:
        """Of these rising offsets, those to hand out. They are unfinished from now on."""
        last = offsets[-1]
        if self._ahead or offsets[0] < self._next:
            offsets = [offset for offset in offsets if self.wanted(offset) == offset]
        self.unfinished.update(offsets)
        self._advance(last + 1)
        return offsets

    def checkpoint(self, limit: int = MAX_METADATA) -> Checkpoint:
        edges = [*sorted(self.unfinished), self._next]
        between = [(a + 1, b) for a, b in pairwise(edges) if b > a + 1]
        return Checkpoint.of(edges[0], between + self._ahead, limit)

    def lag(self, end: int) -> int:
        """How many records before the offset `end` are not finished."""
        skipped = sum(min(b, end) - a for a, b in self._ahead if a < end)
        return len(self.unfinished) + max(0, end - self._next - skipped)

    def _advance(self, offset: int) -> None:
        while self._ahead and self._ahead[0][0] <= offset:
            offset = max(offset, self._ahead.pop(0)[1])
        self._next = max(self._next, offset)
