"""Audit events and alerts as CEF, each short enough for one syslog message."""

from collections.abc import Iterable

from toolbus_consumers.batches import Proven, Seal
from toolbus_consumers.findings import Finding
from toolbus_consumers.ocsf import LOG_VERSION, MAX_RESOURCES, alert_severity, severity
from toolbus_schemas.audit import event_id
from toolbus_schemas.text import visible

MAX_VALUE_BYTES = 256
_SEVERITIES = (0, 1, 3, 5, 8, 10)  # by OCSF's


def activity(seal: Seal, proven: Proven) -> bytes:
    event = proven.event
    # CEF has six free text fields and two flexible ones; the rest go under keys of our own.
    return _line(
        event["code"],
        event["tool"],
        severity(event),
        f"rt={event['time']} externalId={event_id(event)} deviceFacility={seal.head['fleet']} "
        f"cn1Label=sequence cn1={proven.number} cn2Label=durationMicros cn2={event['duration_us']} "
        f"cn3Label=replayed cn3={event['replayed']:d}",
        (
            ("suser=", event["user"]),
            ("sourceServiceName=", event["service"]),
            ("spriv=", event["kind"]),
            ("request=", event["tool"]),
            ("cat=", event["tool_effect"]),
            ("act=", event["decision"]),
            ("outcome=", event["code"]),
            ("reason=", event["reason"]),
            ("cs1Label=tenant cs1=", event["tenant"]),
            ("cs2Label=session cs2=", event["session"]),
            ("cs3Label=run cs3=", event["run"]),
            ("cs4Label=callId cs4=", event["call_id"]),
            ("cs5Label=subject cs5=", event["subject"]),
            ("cs6Label=approver cs6=", event["approver"]),
            ("flexString1Label=effect flexString1=", event["effect"]),
            ("flexString2Label=chain flexString2=", seal.head["chain"]),
            ("toolbusIssuer=", event["issuer"]),
            ("toolbusStep=", event["step"]),
            ("toolbusToolVersion=", event["tool_version"]),
            ("toolbusArgsHash=", event["args_hash"]),
            ("toolbusApprovalId=", event["approval_id"]),
            ("toolbusResources=", ",".join(event["resources"][:MAX_RESOURCES])),
            ("toolbusTraceId=", event["trace_id"]),
        ),
        event["args"],
    )


def alert(finding: Finding, fleet: str, time: int) -> bytes:
    return _line(
        "AUDIT_ALERT",
        f"Audit log: {finding.kind}",
        alert_severity(finding),
        f"rt={time} externalId={finding.id} deviceFacility={fleet}",
        (("reason=", finding.kind), ("flexString2Label=chain flexString2=", finding.chain)),
        str(finding),
    )


def _line(
    code: str, name: str, level: int, fixed: str, fields: Iterable[tuple[str, str]], message: str
) -> bytes:
    parts = [
        f"CEF:0|toolbus|toolbus|{LOG_VERSION}|{_header(code)}|{_header(name)}|{_SEVERITIES[level]}|{fixed}",
        *[key + (text if _plain(text) else _value(text, MAX_VALUE_BYTES)) for key, text in fields if text],
    ]
    if message:
        parts.append("msg=" + _value(message, 1023))
    return " ".join(parts).encode()


def _plain(text: str) -> bool:
    """The usual value, which needs no escape and no cut."""
    return (
        len(text) <= MAX_VALUE_BYTES
        and text.isascii()
        and text.isprintable()
        and "=" not in text
        and "\\" not in text
    )


def _header(text: str) -> str:
    return visible(text, 64).replace("\\", "\\\\").replace("|", "\\|") or "-"


def _value(text: str, limit: int) -> str:
    escaped = visible(text, limit).replace("\\", "\\\\").replace("=", "\\=")
    if len(encoded := escaped.encode()) <= limit:
        return escaped
    # Half an escape at the end would swallow what follows.
    return encoded[: limit - 3].decode(errors="ignore").rstrip("\\") + "…"
