"""The forms in which a sink takes the log."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from toolbus_consumers import cef, ocsf
from toolbus_consumers.batches import Proven, Seal
from toolbus_consumers.findings import Finding
from toolbus_schemas.audit import AuditEvent, event_id

_DAY = 86_400_000
# What each text of an event is cut to, in turn, until its line fits.
_TEXT_BYTES = (None, 4096, 2048, 1024, 512, 256, 128)


class Item(NamedTuple):
    id: str
    time: int  # Unix milliseconds
    stable_time: int  # near `time`, but the same at each delivery of a call
    severity: int  # OCSF's
    body: bytes  # one line, without its end


class Format(Protocol):
    def batch(self, seal: Seal, events: Sequence[Proven]) -> list[Item]: ...
    def alert(self, finding: Finding, fleet: str, time: int) -> Item: ...


class Ocsf:
    """With `proof`, the lines can be verified. An event over `most_bytes` has its longest texts cut."""

    def __init__(self, proof: bool = False, most_bytes: int = sys.maxsize) -> None:
        self._proof, self._most_bytes = proof, most_bytes

    def batch(self, seal: Seal, events: Sequence[Proven]) -> list[Item]:
        items = [_item(ocsf.seal_event(seal), seal.head["time"])] if self._proof else []
        return items + [self._event(seal, one) for one in events]

    def _event(self, seal: Seal, proven: Proven) -> Item:
        for text_bytes in _TEXT_BYTES:
            item = _item(ocsf.activity(seal, proven, self._proof, text_bytes), _stable_time(proven.event))
            if len(item.body) <= self._most_bytes:
                break
        return item

    def alert(self, finding: Finding, fleet: str, time: int) -> Item:
        return _item(ocsf.alert(finding, fleet, time), time)


class Cef:
    def batch(self, seal: Seal, events: Sequence[Proven]) -> list[Item]:
        return [
            Item(
                event_id(one.event),
                one.event["time"],
                _stable_time(one.event),
                ocsf.severity(one.event),
                cef.activity(seal, one),
            )
            for one in events
        ]

    def alert(self, finding: Finding, fleet: str, time: int) -> Item:
        return Item(finding.id, time, time, ocsf.alert_severity(finding), cef.alert(finding, fleet, time))


def _item(document: ocsf.Document, stable_time: int) -> Item:
    uid = document["metadata"]["uid"]
    # A copy, since orjson's bytes keep their whole buffer, and thousands of items may wait for a sink.
    body = memoryview(ocsf.line(document)).tobytes()
    return Item(uid, document["time"], stable_time, document["severity_id"], body)


def _stable_time(event: AuditEvent) -> int:
    # The client chose `sent_at`, so it counts only within the time that the calls topic keeps a call.
    return event["sent_at"] if -_DAY < event["time"] - event["sent_at"] < 8 * _DAY else event["time"]
