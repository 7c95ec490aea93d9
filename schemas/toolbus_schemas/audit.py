"""Audit events, and the signed chain of batches that carries them. The .avsc files describe each field."""

import os
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, TypedDict

import orjson

from .catalog import Builtin
from .framing import Format, long, number
from .keys import Key

AUDIT_EVENT = Format("audit_event", steady=15)
AUDIT_HEAD = Format("audit_head", steady=2)
AUDIT_BATCH = Format("audit_batch")

DIGEST_BYTES = 16
_END_OF_ARRAY = number(0)
_WRITES = ("write", "external", "irreversible")


class AuditEvent(TypedDict):
    time: int
    sent_at: int
    issuer: str
    tenant: str
    user: str
    service: str
    session: str
    kind: str
    run: str
    step: str
    call_id: str
    subject: str
    tool: str
    tool_version: str
    tool_effect: str
    args_hash: str
    args: str
    resources: Sequence[str]
    decision: str
    reason: str
    approval_id: str
    approver: str
    code: str
    effect: str
    replayed: bool
    duration_us: int
    trace_id: str


class AuditHead(TypedDict):
    fleet: str
    chain: str
    first: int
    previous: bytes
    time: int
    last: bool
    key_id: str
    digests: bytes


def join_event(
    steady: tuple[Any, ...],
    time: int,
    sent_at: int,
    texts: tuple[str, ...],
    resources: Sequence[str],
    duration_us: int,
    trace_id: str,
) -> bytes:
    """From its fields in the schema's order. Every call makes one, so it is joined from cached parts."""
    parts = [AUDIT_EVENT.start(*steady), long(time), long(sent_at), *_sized(*map(str.encode, texts))]
    parts += _array([*map(str.encode, resources)])
    parts += long(duration_us), number(len(trace_id)), trace_id.encode("ascii")
    return b"".join(parts)


def event_id(event: AuditEvent) -> str:
    """The same at every delivery of a call, and different for another outcome or call with its id."""
    parts: tuple[str, ...] = (
        event["issuer"],
        event["tenant"],
        event["session"],
        event["call_id"],
        event["code"],
        event["effect"],
        event["decision"],
    )
    # A resume is logged as its write, but under its own name once that has an outcome. Leaving the names
    # out there hides nothing: the ledger refuses any other write with that call id.
    write = event["effect"] != "none" or event["tool_effect"] in _WRITES or event["tool"] == Builtin.RESUME
    if not write or (event["decision"] == "deny" and not event["approval_id"]):
        parts += event["tool"], event["args_hash"]
    return sha256(orjson.dumps(parts)).hexdigest()[:32]


def unverified_events(batch: bytes) -> list[AuditEvent]:
    """A record's events, with no signature checked: for a log that the reader has just written itself."""
    return [AUDIT_EVENT.decode(event) for event in AUDIT_BATCH.decode(batch)["events"]]


def digest(framed_event: bytes) -> bytes:
    return sha256(framed_event).digest()[:DIGEST_BYTES]


class Chain:
    """One process's chain. A head lists each event's digest, so damage to one leaves the rest proven."""

    def __init__(self, fleet: str) -> None:
        self.id = os.urandom(8).hex()
        self._fleet = fleet
        self._count = 0
        self._previous = b""

    def sign(self, events: list[bytes], key: Key, now: float, last: bool = False) -> bytes:
        """The next record of the audit topic, for these framed events."""
        head = b"".join(
            (
                AUDIT_HEAD.start(self._fleet, self.id),
                long(self._count),
                *_sized(self._previous),
                long(int(now * 1000)),
                bytes([last]),
                *_sized(key.id.encode(), b"".join(map(digest, events))),
            )
        )
        self._count += len(events)
        self._previous = sha256(head).digest()
        return b"".join((AUDIT_BATCH.frame, *_sized(head, key.sign(head)), *_array(events)))


def _sized(*fields: bytes) -> list[bytes]:
    parts: list[bytes] = []
    for field in fields:
        parts.append(number(len(field)))
        parts.append(field)
    return parts


def _array(items: Sequence[bytes]) -> list[bytes]:
    return [number(len(items)), *_sized(*items), _END_OF_ARRAY] if items else [_END_OF_ARRAY]
