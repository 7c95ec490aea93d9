"""One batch on its own: who signed it, and which of its events that signature covers."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from toolbus_consumers.findings import Finding, Kind
from toolbus_schemas.audit import (
    AUDIT_BATCH,
    AUDIT_EVENT,
    AUDIT_HEAD,
    DIGEST_BYTES,
    AuditEvent,
    AuditHead,
    digest,
)
from toolbus_schemas.bus import Record
from toolbus_schemas.framing import Rejected
from toolbus_schemas.keys import Keys
from toolbus_schemas.text import visible


@dataclass(frozen=True)
class Seal:
    """A head whose signature is good."""

    head: AuditHead
    raw: bytes
    signature: bytes

    @property
    def hash(self) -> bytes:
        return sha256(self.raw).digest()

    @property
    def end(self) -> int:
        """The number of the chain's next event."""
        return self.head["first"] + len(self.head["digests"]) // DIGEST_BYTES


class Proven(NamedTuple):
    number: int
    event: AuditEvent
    raw: bytes
    place: int  # among the events that were presented


class Checked(NamedTuple):
    seal: Seal | None
    events: list[Proven]
    findings: list[Finding]


def position(record: Record) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}"


def check_record(value: bytes | None, where: str, keys: Keys, fleet: str) -> Checked:
    """Check a record of the audit topic. Any bytes are safe to pass."""
    try:
        batch = AUDIT_BATCH.decode(value or b"")
    except Rejected as error:
        return Checked(None, [], [Finding(Kind.UNREADABLE, where, f"not an audit batch: {error.reason}")])
    seal = authenticate(batch["head"], batch["signature"], where, keys, fleet)
    if isinstance(seal, Finding):
        return Checked(None, [], [seal])
    return check_events(seal, batch["events"], lambda _: where)


def authenticate(raw: bytes, signature: bytes, where: str, keys: Keys, fleet: str | None) -> Seal | Finding:
    try:
        head: AuditHead = AUDIT_HEAD.decode(raw)
    except Rejected as error:
        return Finding(Kind.UNREADABLE, where, f"not a signed head: {error.reason}")
    claim = f"a batch that claims to be chain {visible(head['chain'], 32)} from event {head['first']}"
    key = keys.find("audit", head["key_id"])
    if key is None:
        detail = f"{claim} names key {visible(head['key_id'], 32)}: it is forged, or the key file is stale"
        return Finding(Kind.UNKNOWN_KEY, where, detail)
    if not key.verifies(raw, signature):
        return Finding(Kind.FORGED, where, f"{claim} has a bad signature")
    if fleet is not None and head["fleet"] != fleet:
        return Finding(Kind.FORGED, where, f"{claim} was signed for fleet {visible(head['fleet'], 64)}")
    return Seal(head, raw, signature)


def check_events(seal: Seal, events: Sequence[bytes], where: Callable[[int | None], str]) -> Checked:
    """Hold `events` against the seal. `where` names the place of one of them, or of the seal for None."""
    digests = list(map(digest, events))
    first = seal.head["first"]
    findings: list[Finding] = []

    def report(kind: Kind, place: int | None, detail: str, number: int | None) -> None:
        findings.append(Finding(kind, where(place), detail, seal.head["chain"], number, number))

    if b"".join(digests) == seal.head["digests"]:
        places = list(enumerate(range(len(events)), first))
    else:
        places = _match(seal, digests, report)
    proven = []
    for number, place in places:
        try:
            proven.append(Proven(number, AUDIT_EVENT.decode(events[place]), events[place], place))
        except Rejected:
            report(Kind.UNREADABLE, place, "it is signed, in a format that this version cannot read", number)
    return Checked(seal, proven, findings)


def _match(
    seal: Seal, digests: list[bytes], report: Callable[[Kind, int | None, str, int | None], None]
) -> list[tuple[int, int]]:
    """The number and place of each genuine event of a damaged batch, in the signed order."""
    first, signed = seal.head["first"], seal.head["digests"]
    unused: dict[bytes, deque[int]] = defaultdict(deque)
    for number, start in enumerate(range(0, len(signed), DIGEST_BYTES), first):
        unused[signed[start : start + DIGEST_BYTES]].append(number)
    number_at = {place: unused[one].popleft() for place, one in enumerate(digests) if unused.get(one)}
    missing = {number for numbers in unused.values() for number in numbers}

    before = first - 1
    strangers = []
    for place, one in enumerate(digests):
        if place in number_at:
            if number_at[place] < before:
                report(Kind.REORDERED, place, f"it stands after event {before}", number_at[place])
            before = number_at[place]
        elif one in unused:
            continue  # one more copy of a genuine event
        elif before + 1 in missing:
            before += 1
            missing.remove(before)
            report(Kind.ALTERED, place, "it differs from what was signed", before)
        else:
            strangers.append(place)
    # One finding for all, or a single record of padding could raise a million.
    if strangers:
        report(Kind.FORGED, strangers[0], f"{len(strangers)} event(s) here were never signed", None)
    for number in sorted(missing):
        report(Kind.REMOVED, None, "it is missing from its batch", number)
    return sorted((number, place) for place, number in number_at.items())
