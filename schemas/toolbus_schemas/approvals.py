"""An approval request, as an approver and the notification hook see it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class ApprovalRequest(BaseModel):
    """`arguments` are exact, and a model wrote them: escape them for wherever they are shown."""

    model_config = ConfigDict(frozen=True)

    id: str
    state: Literal["pending", "approved", "denied", "expired", "cancelled"]
    tenant: str
    user: str
    service: str
    session: str
    run: str
    call_id: str
    tool: str
    version: str
    arguments: dict[str, Any]
    summary: str
    cause: Literal["approval_policy", "untrusted_session"]
    roles: list[str]
    requested_at: datetime
    expires_at: datetime
    approver: str
    reason: str
    may_have_run: bool  # a Redis failover may have lost its approval, and the write that followed
