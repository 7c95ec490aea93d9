"""Which batch was signed for which event numbers. It tells a copy from a second history."""

import sqlite3
import weakref
from enum import Enum, auto

from toolbus_consumers.chains import Span

_HASH_BYTES = 16
_LARGEST = 2**63 - 1  # of SQLite's integers


class Met(Enum):
    NEW = auto()  # or forgotten, or seen only with damage
    COPY = auto()
    FORK = auto()


class History:
    """It keeps the latest `most` batches, or else all: past a few megabytes, in a temporary file."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        database = sqlite3.connect(":memory:" if most else "", check_same_thread=False)
        weakref.finalize(self, database.close)
        self._sql = database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE batches (chain, start, end, tip, intact, UNIQUE (chain, start))"
        )

    def meet(self, chain: str, span: Span) -> Met:
        # The rows of a chain never overlap, so only the last that starts before this end can reach it.
        known = self._sql.execute(
            "SELECT end, tip, intact FROM batches WHERE chain = ? AND start < ? ORDER BY start DESC LIMIT 1",
            (chain, min(span.end, _LARGEST)),
        ).fetchone()
        if known is None or known[0] <= span.start or span.start == span.end:
            return Met.NEW
        return Met.FORK if known[1] != span.tip[:_HASH_BYTES] else Met.COPY if known[2] else Met.NEW

    def add(self, chain: str, span: Span, intact: bool = True) -> None:
        """For a batch that was met as new."""
        if span.start < span.end:
            row = (chain, span.start, min(span.end, _LARGEST), span.tip[:_HASH_BYTES], intact)
            self._sql.execute("REPLACE INTO batches VALUES (?, ?, ?, ?, ?)", row)
            if self._most:
                self._sql.execute("DELETE FROM batches WHERE rowid <= last_insert_rowid() - ?", [self._most])
