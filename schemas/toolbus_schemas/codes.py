"""Result codes and effects."""

from enum import StrEnum
from typing import Literal

Effect = Literal["none", "applied", "unknown"]
ToolEffect = Literal["read", "write", "external", "irreversible"]


class Code(StrEnum):
    OK = "OK"
    PENDING = "PENDING"
    INVALID_ARGS = "INVALID_ARGS"
    TOOL_NOT_ALLOWED = "TOOL_NOT_ALLOWED"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    FORBIDDEN = "FORBIDDEN"
    NOT_FOUND = "NOT_FOUND"
    PRECONDITION_FAILED = "PRECONDITION_FAILED"
    RATE_LIMITED = "RATE_LIMITED"
    BUDGET_EXCEEDED = "BUDGET_EXCEEDED"
    TIMEOUT = "TIMEOUT"
    RETRYABLE = "RETRYABLE"
    RESULT_TOO_LARGE = "RESULT_TOO_LARGE"
    TOOL_FAILED = "TOOL_FAILED"
    TOOL_DISABLED = "TOOL_DISABLED"
    CANCELLED = "CANCELLED"
    APPROVAL_REQUIRED = "APPROVAL_REQUIRED"
    APPROVAL_DENIED = "APPROVAL_DENIED"
    APPROVAL_EXPIRED = "APPROVAL_EXPIRED"
    IDEMPOTENCY_KEY_REQUIRED = "IDEMPOTENCY_KEY_REQUIRED"
    IDEMPOTENCY_CONFLICT = "IDEMPOTENCY_CONFLICT"
    OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"

    def __repr__(self) -> str:
        return repr(self.value)


# What the model is told to do next. It follows the sentence that says what happened.
ADVICE: dict[str, str] = {
    Code.OK: "",
    Code.PENDING: "Do not call it again; tell the user that it is in progress.",
    Code.INVALID_ARGS: "Correct them and call again.",
    Code.TOOL_NOT_ALLOWED: "Use only the tools that you were given.",
    Code.UNAUTHENTICATED: "Do not retry; the user has to sign in again.",
    Code.FORBIDDEN: "Do not retry; tell the user that this is not permitted.",
    Code.NOT_FOUND: "Check the id with the user.",
    Code.PRECONDITION_FAILED: "Do not repeat the call unchanged; tell the user why.",
    Code.RATE_LIMITED: "Wait before you call it again.",
    Code.BUDGET_EXCEEDED: "Call no more tools; answer with what you have.",
    Code.TIMEOUT: "You may try once more, or tell the user that it is unavailable.",
    Code.RETRYABLE: "You may try again later.",
    Code.RESULT_TOO_LARGE: "Ask for less.",
    Code.TOOL_FAILED: "Tell the user that it did not work.",
    Code.TOOL_DISABLED: "Do not retry; tell the user that it is unavailable for now.",
    Code.CANCELLED: "Call it again only if the user asks.",
    Code.APPROVAL_REQUIRED: "Tell the user that it waits for approval, and do not try another way.",
    Code.APPROVAL_DENIED: "Tell the user, and do not try another way.",
    Code.APPROVAL_EXPIRED: "Ask the user whether to request it again.",
    Code.IDEMPOTENCY_KEY_REQUIRED: "Do not retry; the calling service has to be fixed.",
    Code.IDEMPOTENCY_CONFLICT: "Do not retry; this action was already made with other arguments.",
    Code.OUTCOME_UNKNOWN: "Do not call it again; tell the user that it has to be checked.",
}
