"""Audit events for what the executor decides."""

from collections.abc import Sequence
from typing import Any, cast

import orjson
from pydantic_core import from_json, to_json

from toolbus_schemas.audit import AUDIT_EVENT, AuditEvent, join_event
from toolbus_schemas.bus import Record
from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.ids import MAX_ID_CHARS
from toolbus_schemas.redaction import Redactor

from .calls import Call
from .gate import NO_TOOL

_MAX_ARGUMENT_CHARS = 1000
_BLANK = cast(
    AuditEvent,
    dict.fromkeys(AuditEvent.__annotations__, "")
    | {"sent_at": 0, "resources": (), "replayed": False, "duration_us": 0},
)


def call_event(call: Call, outcome: Outcome, now: float, seconds: float, redactor: Redactor) -> bytes:
    """Encoded. `seconds` is how long the call has been here."""
    caller, tool = call.caller, call.tool
    known = tool is not NO_TOOL
    steady = (
        caller.issuer,
        caller.tenant,
        caller.service,
        caller.kind,
        call.name if known else redactor.text(call.name),
        tool.version,
        tool.effect if known else "",
        outcome.decision,
        outcome.reason,
        outcome.code,
        outcome.effect,
        outcome.replay != "",
        call.subject,
        outcome.approval_id,
        outcome.approver,
    )
    arguments = _named_arguments(call, redactor) if tool.audit_args and call.hash else ""
    return join_event(
        steady,
        int(now * 1000),
        call.sent_at,
        (caller.user, caller.session, call.run_id, call.step, call.id, call.hash, arguments),
        _shown(call.resources, redactor) if call.resources else (),
        int(seconds * 1e6),
        call.trace_id,
    )


def undelivered_event(event: bytes) -> bytes:
    return AUDIT_EVENT.encode(AUDIT_EVENT.decode(event) | {"decision": "undelivered"})


def rejection_event(record: Record, reason: str, now: float) -> AuditEvent:
    """Nothing that the record claims is repeated: anyone could have written it."""
    return _BLANK | {
        "time": int(now * 1000),
        "call_id": f"{record.topic}:{record.partition}:{record.offset}",
        "decision": "deny",
        "reason": reason,
        "code": Code.UNAUTHENTICATED,
        "effect": "none",
    }


def ending_event(request: dict[str, Any], outcome: Outcome, now: float, redactor: Redactor) -> AuditEvent:
    """A write's second outcome, settled or withdrawn, under the identity of whoever made it."""
    same = ("sent_at", "issuer", "tenant", "user", "service", "session", "run", "step", "call_id", "tool")
    known: dict[str, Any] = {
        "time": int(now * 1000),
        "kind": "agent",
        "tool_version": request["version"],
        "tool_effect": request["effect"],
        "args_hash": request["hash"],
        "resources": _shown(request["resources"], redactor),
        "approval_id": outcome.approval_id,
        "approver": outcome.approver,
        "decision": outcome.decision,
        "reason": outcome.reason,
        "code": outcome.code,
        "effect": outcome.effect,
    }
    return cast(AuditEvent, {**_BLANK, **{name: request[name] for name in same}, **known})


def _shown(resources: Sequence[str], redactor: Redactor) -> list[str]:
    return [redactor.text(key)[:MAX_ID_CHARS] for key in resources]


def _named_arguments(call: Call, redactor: Redactor) -> str:
    arguments = from_json(call.canonical)
    shown = {}
    for name in call.tool.audit_args:
        if name in arguments:
            text = redactor.json(to_json(arguments[name])).decode()
            shown[name] = orjson.Fragment(text) if len(text) <= _MAX_ARGUMENT_CHARS else _cut(text)
    return orjson.dumps(shown).decode()


def _cut(text: str) -> str:
    return text[:_MAX_ARGUMENT_CHARS] + "…"
