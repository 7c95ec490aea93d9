"""The values that a tool's author declares policy with, and the error that a handler raises."""

import asyncio
import inspect
import math
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from types import CoroutineType
from typing import Any, Literal

from toolbus_schemas.codes import Code, Effect

# Hooks take (ctx, args), and may be async or plain.
Predicate = Callable[[Any, Any], Awaitable[bool] | bool]

_NOT_ERRORS = {Code.OK, Code.PENDING, Code.APPROVAL_REQUIRED, Code.APPROVAL_DENIED, Code.APPROVAL_EXPIRED}
_DAY = 24 * 3600
# What a forgotten `await` leaves. Not every awaitable: some ORMs' rows await to themselves, without end.
UNFINISHED = (CoroutineType, asyncio.Future)


def error_code(code: str) -> Code:
    if code not in Code.__members__ or code in _NOT_ERRORS:
        allowed = ", ".join(known for known in Code if known not in _NOT_ERRORS)
        raise ValueError(f"{code!r} is not a code that a tool can give. Use one of {allowed}.")
    return Code(code)


def seconds(name: str, value: float | timedelta, most: float = math.inf) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(amount, int | float) or not 0.001 <= amount < math.inf or amount > most:
        limit = f", at most {most:g}" if most < math.inf else ""
        raise ValueError(f"{name} must be a positive number of seconds{limit}, not {value!r}.")
    return float(amount)


def names(option: str, values: Sequence[str]) -> tuple[str, ...]:
    # A string is a sequence too, and "admin" must not become five roles.
    given = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else ("",)
    if not all(isinstance(name, str) and name for name in given):
        raise ValueError(f"{option} must be a list of names, not {values!r}.")
    return given


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation may name what exists only for type checkers."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def check_parameters(option: str, function: Any, *parameters: str) -> None:
    try:
        signature(function).bind(*parameters)
    except ValueError:
        return  # a built-in that has no signature
    except TypeError:
        raise ValueError(f"{option} must be a function of ({', '.join(parameters)}).") from None


def check_function(option: str, function: Any, *parameters: str) -> None:
    check_parameters(option, function, *parameters)
    for code in (function, type(function).__call__):
        # Its body would not run when it is called, and yet the call would seem to have succeeded.
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise ValueError(f"{option} must return its answer, not yield it.")


class ToolError(Exception):
    """An expected failure. The model reads `message`.

    From a write it means that nothing happened, except for RETRYABLE, TIMEOUT and TOOL_FAILED, which mean
    that it may have. `effect` says otherwise.
    """

    def __init__(
        self,
        code: str,
        message: str = "",
        *,
        effect: Effect | None = None,
        retry_after: float | timedelta | None = None,
    ) -> None:
        if effect not in (None, "none", "applied", "unknown"):
            raise ValueError(f"effect must be 'none', 'applied' or 'unknown', not {effect!r}.")
        super().__init__(message)
        self.code, self.message = error_code(code), str(message)
        wait = retry_after.total_seconds() if isinstance(retry_after, timedelta) else retry_after
        self.effect, self.retry_after = effect, float(wait or 0)


@dataclass(frozen=True, kw_only=True)
class Approval:
    """When a write waits for a person, and who that may be: an approver with all of `roles`."""

    roles: Sequence[str]
    when: Predicate | None = None
    summary: Callable[[Any, Any], Awaitable[str] | str] | str = ""
    expires: float | timedelta = _DAY
    by_requester: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "roles", names("An approval's roles", self.roles))
        if not isinstance(self.by_requester, bool):
            raise ValueError("An approval's by_requester must be True or False.")
        if self.when is not None:
            check_function("An approval's when", self.when, "ctx", "args")
        if not isinstance(self.summary, str):
            check_function("An approval's summary, unless it is text,", self.summary, "ctx", "args")
        _ = self.patience

    @property
    def patience(self) -> int:
        """How long a request waits for its decision, and then for its resume, in milliseconds."""
        return int(seconds("An approval's expires", self.expires, 30 * _DAY) * 1000)


@dataclass(frozen=True)
class Rate:
    """At most `calls` starts in any `per` seconds, for each user, tenant, or service within a tenant."""

    calls: int
    per: float | timedelta
    _: KW_ONLY
    by: Literal["user", "tenant", "service"] = "user"

    def __post_init__(self) -> None:
        if not isinstance(self.calls, int) or self.calls < 1:
            raise ValueError(f"A rate's calls must be a positive whole number, not {self.calls!r}.")
        if self.by not in ("user", "tenant", "service"):
            raise ValueError(f"A rate is by 'user', 'tenant' or 'service', not {self.by!r}.")
        self.rule("")

    def rule(self, owner: str) -> dict[str, Any]:
        per = int(seconds("A rate's per", self.per, 31 * _DAY) * 1000)
        return {"name": f"{owner}:{self.by}:{per}", "by": self.by, "calls": self.calls, "per": per}


def rates(rate: Rate | Sequence[Rate]) -> tuple[Rate, ...]:
    given = (rate,) if isinstance(rate, Rate | str) else tuple(rate)
    if not all(isinstance(one, Rate) for one in given):
        raise ValueError(f"rate must be like Rate(10, per=60, by='user'), or a list of those, not {rate!r}.")
    if len({one.rule("")["name"] for one in given}) < len(given):
        raise ValueError("Two rates have the same `per` and `by`: keep one.")
    return given
