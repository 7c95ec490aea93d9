"""What can be wrong with an audit log."""

from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256

import orjson


class Kind(StrEnum):
    ALTERED = "altered"
    FORGED = "forged"
    REMOVED = "removed"
    REORDERED = "reordered"
    BROKEN_LINK = "broken_link"
    UNKNOWN_KEY = "unknown_key"
    UNREADABLE = "unreadable"
    PARKED = "parked"  # a sink refused the event
    ALERT = "alert"  # a file holds an alert of the forwarder's


@dataclass(frozen=True)
class Finding:
    """`chain`, `first` and `last` (event numbers, inclusive) are given only when a signature backs them."""

    kind: Kind
    where: str  # topic:partition:offset, or file:line
    detail: str
    chain: str = ""
    first: int | None = None
    last: int | None = None

    @property
    def id(self) -> str:
        """The same each time that the same damage is read."""
        return sha256(orjson.dumps([self.kind, self.where, self.chain, self.first])).hexdigest()[:32]

    def __str__(self) -> str:
        what = f"chain {self.chain}" if self.chain else ""
        if self.first is not None and self.last is not None:
            what = f"{numbers(self.first, self.last)} of {what}"
        return ": ".join(filter(None, (self.kind, what, f"{self.detail} ({self.where})")))


def numbers(first: int, last: int) -> str:
    return f"event {first}" if first == last else f"events {first} to {last}"
