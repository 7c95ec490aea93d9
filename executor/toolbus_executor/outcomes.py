"""Every outcome that toolbus itself gives, by its reason: the word that the audit log shows."""

from typing import Literal

from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome

_Decision = Literal["allow", "deny", "hold"]

REASONS: dict[str, tuple[Code, _Decision, str]] = {
    # The gate
    "session_expired": (Code.UNAUTHENTICATED, "deny", "The session has expired."),
    "unknown_tool": (Code.TOOL_NOT_ALLOWED, "deny", "This session has no such tool."),
    "not_in_session": (Code.TOOL_NOT_ALLOWED, "deny", "This session has no such tool."),
    "wrong_kind": (Code.FORBIDDEN, "deny", "This kind of session cannot make this call."),
    "missing_role": (Code.FORBIDDEN, "deny", "The user lacks a role that this needs."),
    "invalid_args": (Code.INVALID_ARGS, "deny", ""),
    "key_required": (Code.IDEMPOTENCY_KEY_REQUIRED, "deny", "A write needs an idempotency key."),
    "tool_changed": (Code.RETRYABLE, "deny", "The call was sent as a read, but the tool now makes changes."),
    "clock_skew": (Code.PRECONDITION_FAILED, "deny", "The calling service's clock is ahead of the fleet's."),
    "deadline": (Code.TIMEOUT, "deny", "The deadline passed before it could start."),
    "tool_unavailable": (Code.TOOL_DISABLED, "deny", "This tool is disabled."),
    "busy": (Code.RATE_LIMITED, "deny", "Too many calls are in progress."),
    # The tool's own rules
    "not_authorized": (Code.FORBIDDEN, "deny", "The user may not do this."),
    "policy_failed": (Code.FORBIDDEN, "deny", "The permission could not be checked."),
    "tool_code_failed": (Code.TOOL_FAILED, "deny", "The tool failed before it started."),
    # The ledger
    "session_revoked": (Code.UNAUTHENTICATED, "deny", "The session was revoked."),
    "user_revoked": (Code.UNAUTHENTICATED, "deny", "The user's access was revoked."),
    "tool_disabled": (Code.TOOL_DISABLED, "deny", "This tool is disabled."),
    "service_disabled": (Code.TOOL_DISABLED, "deny", "Tools are disabled for this service."),
    "writes_disabled": (Code.TOOL_DISABLED, "deny", "All tools that change something are disabled."),
    "round_budget": (Code.BUDGET_EXCEEDED, "deny", "This run has used all its rounds."),
    "call_budget": (Code.BUDGET_EXCEEDED, "deny", "This run has used all its calls."),
    "session_budget": (Code.BUDGET_EXCEEDED, "deny", "This session has used all its calls."),
    "rate": (Code.RATE_LIMITED, "deny", "The rate limit is reached."),
    "key_conflict": (Code.IDEMPOTENCY_CONFLICT, "deny", "The idempotency key belongs to another call."),
    "conflict": (Code.IDEMPOTENCY_CONFLICT, "deny", "The call id belongs to another call."),
    "write_conflict": (Code.OUTCOME_UNKNOWN, "deny", "The call id belongs to a write with other arguments."),
    "cancelled": (Code.CANCELLED, "deny", "The call was cancelled."),
    "unseen": (Code.TIMEOUT, "deny", "The fleet has no outcome for this call, and it changed nothing."),
    "no_ledger": (Code.TIMEOUT, "deny", "The fleet could not check the call before its deadline."),
    # Approvals
    "approval_policy": (Code.APPROVAL_REQUIRED, "hold", "A person has to approve this first."),
    "untrusted_session": (Code.APPROVAL_REQUIRED, "hold", "A person has to approve this first."),
    "approved": (Code.APPROVAL_REQUIRED, "hold", "This is approved, and runs when it is resumed."),
    "approval_denied": (Code.APPROVAL_DENIED, "deny", "The approver said no."),
    "approval_expired": (Code.APPROVAL_EXPIRED, "deny", "The approval request has expired."),
    "nothing_to_resume": (Code.NOT_FOUND, "deny", "This session has no approval request for that call."),
    "summary_too_long": (Code.PRECONDITION_FAILED, "deny", "It is too long to show to an approver."),
    # Approvers and operators
    "no_request": (Code.NOT_FOUND, "deny", "There is no approval request with that id."),
    "own_request": (Code.FORBIDDEN, "deny", "Whoever made a request cannot decide it."),
    "approver_lacks_role": (Code.FORBIDDEN, "deny", "The approver lacks a role that this request needs."),
    "already_decided": (Code.PRECONDITION_FAILED, "deny", "The request is no longer open."),
    "wrong_operator": (Code.FORBIDDEN, "deny", 'This needs an operator of the tenant "*".'),
    "nothing_to_settle": (Code.NOT_FOUND, "deny", "No unsettled outcome has that id."),
    "ambiguous_id": (
        Code.PRECONDITION_FAILED,
        "deny",
        "Several sessions used that call id: give the whole id.",
    ),
    "handler_running": (
        Code.PRECONDITION_FAILED,
        "deny",
        "Its handler is still running, so it may yet happen.",
    ),
    "already_settled": (Code.PRECONDITION_FAILED, "deny", "It was settled meanwhile."),
    "no_such_tool": (Code.NOT_FOUND, "deny", "No executor has a tool of that name."),
    # Reads that ran
    "timeout": (Code.TIMEOUT, "allow", "The tool did not answer in time."),
    "error": (Code.TOOL_FAILED, "allow", "The tool failed."),
    "undeclared_host": (Code.TOOL_FAILED, "deny", "The tool was kept from a host that it may not reach."),
    "stopped": (Code.CANCELLED, "allow", "The call was cancelled."),
    "pending": (Code.PENDING, "allow", "The call has not finished yet."),
    # Results that cannot be shown
    "too_large": (Code.RESULT_TOO_LARGE, "allow", "The result is too large to show."),
    "bad_result": (Code.TOOL_FAILED, "allow", "The tool's result could not be read."),
    # Writes that may have happened
    "write_timeout": (Code.OUTCOME_UNKNOWN, "allow", "It did not finish in time, and may have happened."),
    "write_error": (Code.OUTCOME_UNKNOWN, "allow", "It failed part of the way, and may have happened."),
    "write_undeclared_host": (
        Code.OUTCOME_UNKNOWN,
        "deny",
        "It was kept from a host that it may not reach. What it did before that may have happened.",
    ),
    "write_stopped": (
        Code.OUTCOME_UNKNOWN,
        "allow",
        "It was cancelled while running, and may have happened.",
    ),
    "executor_lost": (Code.OUTCOME_UNKNOWN, "allow", "It was interrupted, and may have happened."),
    "still_running": (Code.OUTCOME_UNKNOWN, "allow", "The same write is still running."),
    "forgotten": (Code.OUTCOME_UNKNOWN, "deny", "The fleet cannot tell whether this has happened."),
    "write_no_ledger": (Code.OUTCOME_UNKNOWN, "deny", "The fleet cannot tell whether this has happened."),
    # Settled by an operator
    "settled_applied": (Code.OK, "allow", "An operator confirmed that it happened."),
    "settled_none": (Code.RETRYABLE, "allow", "An operator confirmed that it did not happen."),
}


def outcome_for(reason: str, detail: str = "") -> Outcome:
    code, decision, message = REASONS[reason]
    effect: Literal["none", "unknown"] = "unknown" if code in (Code.OUTCOME_UNKNOWN, Code.PENDING) else "none"
    return Outcome(code, effect, decision, reason, f"{message} {detail}".strip())


class Denied(Exception):
    """A built-in call's refusal, by its reason."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.outcome = outcome_for(reason, detail)
