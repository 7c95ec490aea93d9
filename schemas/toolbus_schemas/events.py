"""Calls, results, hints and dead letters. The .avsc files describe each field."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict

from .codes import Effect
from .framing import Format, Rejected, number, payload_at
from .ids import CALL_ID, CALL_ID_CHARS, MAX_ID_CHARS
from .sealing import seal, unseal

CALL = Format("call")
CALL_BODY = Format("call_body", steady=5)
RESULT = Format("result")
OUTCOME = Format("outcome", steady=10)
HINT = Format("hint")
DEAD_LETTER = Format("dead_letter")

MAX_ARGUMENT_BYTES = 256 * 1024
EXCERPT_BYTES = 96
_ID_PREFIX = number(CALL_ID_CHARS)
_RESULT_START = RESULT.frame + _ID_PREFIX

# What a hint's cause means for the developer.
HINTS = {
    "unknown_signing_key": "the executors do not know the key that signed this session",
    "bad_signature": "the session's signature does not verify",
    "wrong_issuer": "the signing key belongs to another issuer",
    "wrong_audience": "the session was issued for another fleet",
    "wrong_algorithm": "the session is not signed with Ed25519",
    "unknown_fleet_key": "the session's key is encrypted to a fleet key that the executors do not hold",
    "not_yet_valid": "the issuer's clock is ahead of the executors'",
    "bad_envelope": "the session's envelope is malformed",
    "bad_seal": "the call was not sealed with this session's key",
}


class Call(TypedDict):
    envelope: bytes
    call_id: str
    run_id: str
    tool: str
    reply_partition: int
    sealed: bytes


# A call body without its arguments: host_key, keep, as_read, idempotency_key and step.
Placement = tuple[bool, bool, bool, str, str]


class DeadLetter(TypedDict):
    time: int
    topic: str
    partition: int
    offset: int
    reason: str
    size: int
    excerpt: bytes


@dataclass(slots=True)
class Outcome:
    code: str
    effect: Effect = "none"
    decision: Literal["allow", "deny", "hold"] = "allow"
    reason: str = ""
    message: str = ""
    replay: Literal["", "stored", "repeat"] = ""
    untrusted: bool = False
    retry_after: int = 0
    approval_id: str = ""
    approver: str = ""
    value: bytes = b""

    def encode(self) -> bytes:
        start = OUTCOME.start(
            self.code,
            self.effect,
            self.decision,
            self.reason,
            self.message,
            self.replay,
            self.untrusted,
            self.retry_after,
            self.approval_id,
            self.approver,
        )
        return start + number(len(self.value)) + self.value

    @staticmethod
    def decode(raw: bytes) -> Outcome:
        steady, value = OUTCOME.split(raw)
        outcome = Outcome(*steady)
        outcome.value = value
        return outcome

    def as_value(self) -> dict[str, Any]:
        """As JSON data, which is how a built-in call reports on another call."""
        return asdict(self) | {"value": self.value.decode()}

    @staticmethod
    def from_value(fields: dict[str, Any]) -> Outcome:
        return Outcome(**fields | {"value": fields["value"].encode()})


def encode_body(placement: Placement, arguments: bytes) -> bytes:
    return CALL_BODY.start(*placement) + number(len(arguments)) + arguments


def encode_call(
    envelope: bytes, key: bytes, call_id: bytes, run_id: str, tool: str, reply_partition: int, body: bytes
) -> bytes:
    """Joined here, since with many runs or tools these fields repeat too seldom for a cache."""
    run, name = run_id.encode(), tool.encode()
    fields = (number(len(envelope)), envelope, number(len(run)), run, number(len(name)), name)
    return seal(b"".join((CALL.frame, *fields, number(reply_partition), _ID_PREFIX, call_id)), body, key[:32])


def decode_call(raw: bytes) -> Call:
    call: Call = CALL.decode(raw)
    if not (CALL_ID.fullmatch(call["call_id"]) and 0 < len(call["run_id"]) <= MAX_ID_CHARS):
        raise Rejected("malformed")
    return call


def open_call(raw: bytes, call: Call, key: bytes) -> tuple[Placement, bytes]:
    """Its placement, and its arguments."""
    placement, arguments = CALL_BODY.split(unseal(raw, call["sealed"], key[:32]))
    if len(placement[3]) > MAX_ID_CHARS or len(placement[4]) > MAX_ID_CHARS:
        raise Rejected("malformed")
    return placement, arguments


def encode_result(envelope: bytes, key: bytes, call_id: bytes, outcome: bytes) -> bytes:
    return seal(_RESULT_START + call_id, outcome, key[32:], envelope)


def open_result(envelope: bytes, key: bytes, call_id: bytes, raw: bytes) -> Outcome:
    # The Kafka key is not sealed: without this, one call's result could be passed off as another's.
    clear = _RESULT_START + call_id
    if not raw.startswith(clear):
        raise Rejected("bad_seal")
    return Outcome.decode(unseal(raw, payload_at(raw, len(clear)), key[32:], envelope))
