"""Calls, results, hints and dead letters. The .avsc files describe each field."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from .codes import Effect
from .framing import Format, Rejected
from .ids import CALL_ID, MAX_ID_CHARS
from .sealing import seal, unseal

CALL = Format("call", steady=4)
CALL_BODY = Format("call_body", steady=3)
RESULT = Format("result")
OUTCOME = Format("outcome", steady=10)
HINT = Format("hint")
DEAD_LETTER = Format("dead_letter")

MAX_ARGUMENT_BYTES = 256 * 1024
EXCERPT_BYTES = 96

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


class CallBody(TypedDict):
    step: str
    idempotency_key: str
    host_key: bool
    keep: bool
    arguments: bytes


class DeadLetter(TypedDict):
    time: int
    topic: str
    partition: int
    offset: int
    reason: str
    size: int
    excerpt: bytes


@dataclass
class Outcome:
    code: str
    effect: Effect = "none"
    decision: Literal["allow", "deny", "hold"] = "allow"
    reason: str = ""
    message: str = ""
    value: bytes = b""
    replay: Literal["", "stored", "repeat"] = ""
    untrusted: bool = False
    retry_after: int = 0
    approval_id: str = ""
    approver: str = ""

    def encode(self) -> bytes:
        return OUTCOME.encode(self.__dict__)

    @staticmethod
    def decode(raw: bytes) -> Outcome:
        return Outcome(**OUTCOME.decode_alike(raw))

    def as_value(self) -> dict[str, Any]:
        """As JSON data, which is how a built-in call reports on another call."""
        return self.__dict__ | {"value": self.value.decode()}

    @staticmethod
    def from_value(fields: dict[str, Any]) -> Outcome:
        return Outcome(**fields | {"value": fields["value"].encode()})


def encode_call(
    envelope: bytes, key: bytes, call_id: str, run_id: str, tool: str, reply_partition: int, body: CallBody
) -> bytes:
    clear = {
        "envelope": envelope,
        "call_id": call_id,
        "run_id": run_id,
        "tool": tool,
        "reply_partition": reply_partition,
    }
    return seal(CALL, clear, CALL_BODY.encode(body), key[:32])


def decode_call(raw: bytes) -> Call:
    call: Call = CALL.decode(raw)
    if not (CALL_ID.fullmatch(call["call_id"]) and 0 < len(call["run_id"]) <= MAX_ID_CHARS):
        raise Rejected("malformed")
    return call


def open_call(raw: bytes, call: Call, key: bytes) -> CallBody:
    body: CallBody = CALL_BODY.decode(unseal(raw, call["sealed"], key[:32]))
    if len(body["step"]) > MAX_ID_CHARS or len(body["idempotency_key"]) > MAX_ID_CHARS:
        raise Rejected("malformed")
    return body


def encode_result(envelope: bytes, key: bytes, call_id: str, outcome: bytes) -> bytes:
    return seal(RESULT, {"call_id": call_id}, outcome, key[32:], envelope)


def open_result(envelope: bytes, key: bytes, call_id: str, raw: bytes) -> Outcome:
    result = RESULT.decode(raw)
    # The Kafka key is not sealed: without this, one call's result could be passed off as another's.
    if result["call_id"] != call_id:
        raise Rejected("bad_seal")
    return Outcome.decode(unseal(raw, result["sealed"], key[32:], envelope))
