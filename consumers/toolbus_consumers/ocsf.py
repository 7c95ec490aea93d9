"""Audit events, seals and alerts as OCSF 1.8.0.

Exported files are verified by making each line again, so any change here needs a new LOG_VERSION.
"""

import json
from base64 import b64encode
from operator import itemgetter
from typing import Any, cast, get_type_hints

import orjson

from toolbus_consumers.batches import Proven, Seal
from toolbus_consumers.findings import Finding, Kind
from toolbus_schemas.audit import AuditEvent, event_id

LOG_VERSION = "1"
BASE_EVENT, DETECTION_FINDING, API_ACTIVITY = 0, 2004, 6003
INFORMATIONAL, LOW, MEDIUM, HIGH, CRITICAL = 1, 2, 3, 4, 5

MAX_CHARS = 256
MAX_ARGS_CHARS = 4096
MAX_RESOURCES = 16

Document = dict[str, Any]

_TEXT_FIELDS = [name for name, kind in get_type_hints(AuditEvent).items() if kind is str]
_texts = itemgetter(*_TEXT_FIELDS)
_PRODUCT = {"name": "toolbus", "vendor_name": "toolbus"}
_PROFILES = ("security_control", "trace")
_ACTIVITIES = {"read": (2, "Read"), "write": (3, "Update")}
_ACTIONS_AND_DISPOSITIONS = {"allow": (1, 1), "deny": (2, 2), "hold": (2, 14)}


def severity(event: AuditEvent) -> int:
    if event["effect"] == "unknown":
        return HIGH
    if event["decision"] in ("deny", "undelivered"):
        return MEDIUM
    return INFORMATIONAL if event["code"] == "OK" else LOW


def alert_severity(finding: Finding) -> int:
    return HIGH if finding.kind is Kind.PARKED else CRITICAL


def activity(seal: Seal, proven: Proven, proof: bool = False, text_bytes: int | None = None) -> Document:
    """With `proof`, the signed bytes come along. No text takes more than `text_bytes` of the line."""
    event = _bounded(proven.event)
    if text_bytes:
        event = _shortened(event, text_bytes)
    activity_id, activity_name = _ACTIVITIES.get(event["tool_effect"], (99, "Invoke"))
    action, disposition = _ACTIONS_AND_DISPOSITIONS.get(event["decision"], (0, 27))
    document: Document = {
        "class_uid": API_ACTIVITY,
        "category_uid": 6,
        "activity_id": activity_id,
        "activity_name": activity_name,
        "type_uid": API_ACTIVITY * 100 + activity_id,
        "time": event["time"],
        "duration": event["duration_us"] // 1000,
        "severity_id": severity(event),
        "status_id": 0 if event["effect"] == "unknown" else 1 if event["code"] == "OK" else 2,
        "status_code": event["code"],
        "status_detail": event["reason"],
        "action_id": action,
        "disposition_id": disposition,
        "metadata": {
            "version": "1.8.0",
            "product": _PRODUCT,
            "log_name": seal.head["fleet"],
            "log_version": LOG_VERSION,
            "uid": event_id(proven.event),
            "profiles": _PROFILES,
            "correlation_uid": event["subject"] or event["call_id"],
            "tenant_uid": event["tenant"],
            "sequence": proven.number,
        },
        "actor": {
            "user": {"uid": event["user"]},
            "session": {"uid": event["session"], "issuer": event["issuer"]},
        },
        "src_endpoint": {"svc_name": event["service"]},
        "api": {
            "operation": event["tool"],
            "version": event["tool_version"],
            "request": {"uid": event["call_id"]},
        },
        "resources": [{"uid": resource} for resource in event["resources"]],
        "trace": {"uid": event["trace_id"]},
        "unmapped": {
            "chain": seal.head["chain"],
            "kind": event["kind"],
            "run": event["run"],
            "step": event["step"],
            "subject": event["subject"],
            "sent_at": event["sent_at"],
            "tool_effect": event["tool_effect"],
            "args_hash": event["args_hash"],
            "args": event["args"],
            "decision": event["decision"],
            "approval_id": event["approval_id"],
            "approver": event["approver"],
            "effect": event["effect"],
            "replayed": event["replayed"],
        },
    }
    if event is not proven.event and event != proven.event:
        document["metadata"]["is_truncated"] = True
    if proof:
        document["raw_data"] = b64encode(proven.raw).decode()
    return document


def seal_event(seal: Seal) -> Document:
    """The line that stands before a batch's events in a file."""
    head = seal.head
    return {
        "class_uid": BASE_EVENT,
        "category_uid": 0,
        "activity_id": 99,
        "activity_name": "Seal",
        "type_uid": 99,
        "time": head["time"],
        "severity_id": INFORMATIONAL,
        "metadata": _metadata(head["fleet"], seal.hash.hex()[:32]),
        "unmapped": {"chain": head["chain"], "signature": b64encode(seal.signature).decode()},
        "raw_data": b64encode(seal.raw).decode(),
    }


def alert(finding: Finding, fleet: str, time: int) -> Document:
    numbers = {} if finding.first is None else {"first": finding.first, "last": finding.last}
    return {
        "class_uid": DETECTION_FINDING,
        "category_uid": 2,
        "activity_id": 1,
        "type_uid": DETECTION_FINDING * 100 + 1,
        "time": time,
        "severity_id": alert_severity(finding),
        "is_alert": True,
        "status_code": finding.kind.value,
        "message": str(finding),
        "metadata": _metadata(fleet, finding.id),
        "finding_info": {"uid": finding.id, "title": f"Audit log: {finding.kind}"},
        "unmapped": {"chain": finding.chain, "where": finding.where, **numbers},
    }


def line(document: object) -> bytes:
    """JSON in ASCII: no reader finds a line break in it, and no terminal a command."""
    text = orjson.dumps(document)
    return text if text.isascii() else json.dumps(document, separators=(",", ":")).encode()


def _metadata(fleet: str, uid: str) -> Document:
    return {
        "version": "1.8.0",
        "product": _PRODUCT,
        "log_name": fleet,
        "log_version": LOG_VERSION,
        "uid": uid,
    }


def _bounded(event: AuditEvent) -> AuditEvent:
    if not event["resources"] and max(map(len, _texts(event))) <= MAX_CHARS:
        return event
    cut = {name: text[:MAX_CHARS] for name, text in zip(_TEXT_FIELDS, _texts(event), strict=True)}
    resources = [resource[:MAX_CHARS] for resource in event["resources"][:MAX_RESOURCES]]
    return cast(AuditEvent, {**event, **cut, "args": event["args"][:MAX_ARGS_CHARS], "resources": resources})


def _shortened(event: AuditEvent, most: int) -> AuditEvent:
    def cut(text: str) -> str:
        while (size := len(json.dumps(text))) > most:
            text = text[: len(text) * most // size]
        return text

    texts = dict(zip(_TEXT_FIELDS, map(cut, _texts(event)), strict=True))
    return cast(AuditEvent, {**event, **texts, "resources": [*map(cut, event["resources"])]})
