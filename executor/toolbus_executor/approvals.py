"""Approval requests: how a record reads as one, and who may decide it."""

from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from toolbus_schemas.approvals import ApprovalRequest

from .calls import Caller
from .ledger import Seen

_ENDINGS = {"approval_denied": "denied", "approval_expired": "expired", "cancelled": "cancelled"}


def approval_request(seen: Seen) -> ApprovalRequest:
    head, request = seen.head, seen.request or {}
    same = ("tenant", "user", "service", "session", "run", "call_id", "tool", "version")
    state: Any = "pending" if seen.state == "pending" else _ENDINGS.get(head.get("why", ""), "approved")
    return ApprovalRequest(
        id=seen.id,
        state=state,
        arguments=from_json(request["arguments"]),
        summary=request["terms"]["summary"],
        cause=head["cause"],
        roles=request["terms"]["roles"],
        requested_at=datetime.fromtimestamp(request["sent_at"] / 1000, UTC),
        expires_at=datetime.fromtimestamp(head["expires"] / 1000, UTC),
        approver=head.get("approver", ""),
        reason=head.get("note", ""),
        may_have_run=head.get("doubted", False),
        **{name: request[name] for name in same},
    )


def is_request_of(seen: Seen, tenant: str) -> bool:
    return "terms" in seen.head and (seen.request or {}).get("tenant") == tenant


def has_roles(approver: Caller, seen: Seen) -> bool:
    return approver.roles.issuperset((seen.request or {})["terms"]["roles"])


def is_own(approver: Caller, seen: Seen) -> bool:
    request = seen.request or {}
    return request["user"] == approver.user and not request["terms"]["by_requester"]
