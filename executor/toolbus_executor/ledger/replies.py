"""What the script answers, and the outcome that a record stands for."""

from dataclasses import dataclass
from typing import Any

import orjson
from cramjam import lz4

from toolbus_schemas.events import Outcome

from ..calls import REQUEST_FIELDS
from ..outcomes import outcome_for

_PACKED = b"L"  # then an LZ4 block. A request starts with "[", and a plain outcome with Avro's magic.
_PACK_FROM_BYTES = 1024
_DOUBTED = "The fleet may have forgotten that it was approved and has run."


def packed(outcome: bytes) -> bytes:
    """An outcome as Redis holds it. Memory is what the ledger runs out of first."""
    return outcome if len(outcome) < _PACK_FROM_BYTES else _PACKED + bytes(lz4.compress_block(outcome))


def _unpacked(body: bytes) -> bytes:
    return bytes(lz4.decompress_block(body[1:])) if body.startswith(_PACKED) else body


@dataclass(slots=True)
class Seen:
    """A call's record. records.lua has the states."""

    id: str
    head: dict[str, Any]
    body: bytes
    replay: Any
    revoked: str

    @staticmethod
    def read(reply: list[bytes]) -> Seen:
        _, record_id, head, body, replay, revoked = reply
        return Seen(record_id.decode(), orjson.loads(head), body, replay.decode(), revoked.decode())

    @property
    def state(self) -> str:
        return str(self.head["state"])

    @property
    def request(self) -> dict[str, Any] | None:
        """The write that was asked for, until an outcome takes its place."""
        if not self.body.startswith(b"["):
            return None
        return dict(zip(REQUEST_FIELDS, orjson.loads(self.body), strict=True))

    def outcome(self) -> Outcome:
        outcome = self._recorded()
        if self.head.get("doubted"):
            outcome.effect, outcome.message = "unknown", f"{outcome.message} {_DOUBTED}"
        return outcome

    def _recorded(self) -> Outcome:
        head = self.head
        if self.state in ("pending", "approved"):
            outcome = outcome_for("approved" if self.state == "approved" else head["cause"])
            outcome.approval_id, outcome.approver = self.id, head.get("approver", "")
            return outcome
        if self.state == "done" and "why" in head:
            denied = head["why"] == "approval_denied"  # any other note is a reason for approving
            outcome = outcome_for(head["why"], head.get("note", "") if denied else "")
            outcome.retry_after = head.get("retry_after", 0)
        elif self.state == "done":
            outcome = Outcome.decode(_unpacked(self.body))
        elif self.state == "unknown":
            outcome = outcome_for(head.get("cause", "forgotten"))
        elif self.state == "running":
            outcome = outcome_for("still_running" if head.get("write") else "deadline")
        else:
            outcome = outcome_for("forgotten")
        outcome.replay = self.replay
        outcome.approval_id = self.id if "terms" in head else head.get("approval", "")
        outcome.approver = head.get("approver", "")
        return outcome


@dataclass(slots=True)
class Verdict:
    """claim.lua lists the kinds."""

    kind: str
    detail: str = ""
    marks: str = ""
    seen: Seen | None = None
    head: bytes = b""  # of a write that this executor now owns

    @staticmethod
    def read(reply: Any) -> Verdict:
        if type(reply) is bytes:
            return _PLAIN[reply]
        if reply[0] == b"seen":
            return Verdict("seen", seen=Seen.read(reply))
        if reply[0] in (b"run", b"rerun", b"recover"):
            return Verdict(reply[0].decode(), "", "", None, reply[1])
        kind, detail, marks = (*reply, b"", b"")[:3]
        return Verdict(kind.decode(), detail.decode(), marks.decode())


_PLAIN = {kind.encode(): Verdict(kind) for kind in ("run", "stored")}
