"""What a handler's return or exception means: the outcome, shaped, redacted and bounded."""

import logging
import re
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping
from contextlib import suppress

import orjson
from pydantic import ValidationError

from toolbus_schemas.bus import MAX_RECORD_BYTES
from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.redaction import Redactor
from toolbus_schemas.text import visible

from .hosts import HostNotAllowed
from .options import ToolError
from .outcomes import Denied, outcome_for
from .tools import Tool

log = logging.getLogger("toolbus")

MAX_MESSAGE_CHARS = 500
# Raised by a write, these do not say how far it got.
_INCONCLUSIVE = {Code.RETRYABLE, Code.TIMEOUT, Code.TOOL_FAILED, Code.OUTCOME_UNKNOWN}
# With room for the escapes that `toolbus.result` adds when it wraps a value.
_MAX_VALUE_BYTES = MAX_RECORD_BYTES - 50_000


class Judge:
    def __init__(self, errors: Mapping[type[Exception], Code], redactor: Redactor) -> None:
        self._errors, self._redactor = errors, redactor

    def returned(self, tool: Tool, value: object, as_proof: bool = False) -> Outcome:
        try:
            data = tool.returns.json(value, as_proof)
            if len(data) <= 2 * _MAX_VALUE_BYTES:  # more would be searched only to be refused
                data = self._redactor.json(data)
        except Exception as error:
            log.error("The result of %s does not fit its return type: %s", tool.name, _without_values(error))
            if tool.write and _holds_undone_work(value):
                return outcome_for("write_error")
            outcome = outcome_for("bad_result")
        else:
            if len(data) <= tool.max_result_chars or _fits(data, tool.max_result_chars):
                outcome = Outcome(Code.OK)
                outcome.value, outcome.untrusted = data, tool.untrusted
            else:
                outcome = outcome_for("too_large")
        outcome.effect = "none" if tool.effect == "read" else "applied"
        return outcome

    def raised(self, tool: Tool, error: BaseException, stopped: str) -> Outcome:
        """`stopped` is "timeout" or "stopped" if the executor interrupted the handler."""
        if isinstance(error, Denied):
            return error.outcome
        changes, retry_after, lone = tool.effect != "read", 0, _lone(error)
        # Of a write's task group, one task's refusal says nothing about the others.
        known = self.recognised(error if changes else lone)
        if known and (known.effect or not stopped):
            outcome = self.refusal(tool, known)
            if changes:
                outcome.effect = known.effect or ("unknown" if known.code in _INCONCLUSIVE else "none")
            if outcome.effect != "unknown":
                return outcome
            retry_after = outcome.retry_after if tool.idempotent else 0
        elif not stopped:
            log.error("The tool %s raised.", tool.name, exc_info=error)
        cause = stopped or ("undeclared_host" if isinstance(lone, HostNotAllowed) else "error")
        outcome = outcome_for(f"write_{cause}" if changes else cause)
        outcome.retry_after = retry_after
        return outcome

    def recognised(self, error: BaseException) -> ToolError | None:
        if isinstance(error, ToolError):
            with suppress(Exception):  # a subclass may skip __init__, or change what it has set
                return ToolError(
                    error.code, error.message, effect=error.effect, retry_after=error.retry_after
                )
        for kind in type(error).__mro__:
            if code := self._errors.get(kind):
                with suppress(Exception):  # from its __str__
                    # A backend's own trouble is no message for a model.
                    return ToolError(code, "" if code in _INCONCLUSIVE else str(error))
                return ToolError(code)
        return None

    def refusal(self, tool: Tool, error: ToolError) -> Outcome:
        return Outcome(
            error.code,
            reason="tool_error",
            message=self.text(error.message, MAX_MESSAGE_CHARS),
            untrusted=tool.untrusted,
            retry_after=int(min(max(0, error.retry_after), 10**6) * 1000),
        )

    def text(self, text: str, limit: int) -> str:
        # Redacted before it is cut: half a secret would no longer be recognised.
        return visible(self._redactor.text(text[: 100 * limit]), limit)


def release_frames(error: BaseException) -> None:
    """An error from a future is in a cycle with its frames, whose locals would await the collector."""
    for name in ("__traceback__", "__context__", "__cause__"):
        BaseException.__setattr__(error, name, None)  # its class may be a frozen dataclass


def _lone(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _holds_undone_work(value: object) -> bool:
    """A generator whose body has not run to its end, or a call that lacks its `await`."""
    due, seen = [value], set()
    while due:
        part = due.pop()
        if isinstance(part, Awaitable | Generator | AsyncGenerator | map):
            return True
        if isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            due += part.values() if isinstance(part, dict) else part
    return False


def _fits(data: bytes, most: int) -> bool:
    if len(data) > min(6 * most + 2, _MAX_VALUE_BYTES):
        return False
    # The model reads a string without its quotes and escapes.
    return len(orjson.loads(data) if data.startswith(b'"') else data.decode()) <= most


def _without_values(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return ", ".join(f"{'.'.join(map(str, e['loc']))} ({e['type']})" for e in error.errors()[:5])
    fields = re.findall(r"\[field_name='(\w+)'", str(error))[:1]
    return " in the field ".join([type(error).__name__, *fields])
