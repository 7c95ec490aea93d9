"""The tool's own hooks. One that raises, hangs or gives no clear answer never lets a call through."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome

from .calls import Call, Terms
from .context import Context, Surroundings
from .judging import Judge, release_frames
from .options import UNFINISHED, is_async
from .outcomes import outcome_for
from .seats import Seat
from .threads import Threads
from .toolbox import Toolbox

log = logging.getLogger("toolbus")

HOOK_SECONDS = 5
_STOOD_STILL_SECONDS = 0.25
_MAX_SUMMARY_CHARS = 20_000


class Policy:
    def __init__(self, toolbox: Toolbox, surroundings: Surroundings, judge: Judge, threads: Threads) -> None:
        self._toolbox, self._surroundings, self._judge = toolbox, surroundings, judge
        self._threads = threads

    async def authorize(self, call: Call) -> Outcome | None:
        """The refusal, if there is one."""
        if call.tool.authorize is None or call.authorized:
            return None
        try:
            call.authorized = _yes_or_no(await self._ask(call.tool.authorize, call))
        except Exception as error:
            return self._failed(call, "authorize", error)
        return None if call.authorized else outcome_for("not_authorized")

    async def set_terms(self, call: Call, cause: str) -> Outcome | None:
        """Work out whether the write needs approval, and of what. With a `cause`, it does."""
        approval = call.tool.approval or self._toolbox.untrusted_approval
        try:
            if not cause and approval.when and not _yes_or_no(await self._ask(approval.when, call)):
                return None
            summary = approval.summary
            text = summary if isinstance(summary, str) else await self._ask(summary, call)
            if not isinstance(text, str):
                raise TypeError(f"a summary must be text, not a {type(text).__name__}")
        except Exception as error:
            return self._failed(call, "approval", error)
        # It is never cut: a model could push what the decision rests on past the end.
        shown = self._judge.text(text, _MAX_SUMMARY_CHARS + 1)
        if max(len(text), len(shown)) > _MAX_SUMMARY_CHARS:
            return outcome_for("summary_too_long")
        call.terms = Terms(
            cause or "approval_policy",
            shown,
            sorted(approval.roles),
            approval.by_requester,
            approval.patience,
        )
        return None

    async def reconcile(self, call: Call) -> Outcome | None:
        """The outcome, if the backend shows that the write happened. Finding nothing proves nothing."""
        if call.tool.reconcile is None or not call.hash:
            return None
        try:
            value = await self._ask(call.tool.reconcile, call)
            if isinstance(value, Iterator):  # true even if it is empty
                raise TypeError("it must return the result or None, not an iterator")
            if not value:
                return None
        except Exception as error:
            log.exception("The reconcile hook of %s failed, so the outcome stays unknown.", call.name)
            release_frames(error)
            return None
        outcome = self._judge.returned(call.tool, value, as_proof=True)
        if outcome.code not in (Code.OK, Code.RESULT_TOO_LARGE) and value is not True:
            return None  # such as a response that says "not found"
        outcome.reason = outcome.reason or "reconciled"
        return outcome

    async def run_hook(self, hook: Callable[..., Any], seconds: float, seat: Seat | None, *given: Any) -> Any:
        # A task of its own, so that even a hook that ignores cancellation is left behind.
        task = asyncio.create_task(self._call(hook, seat, given))
        ends = time.monotonic() + seconds
        try:
            await asyncio.wait([task], timeout=seconds)
            if not task.done() and time.monotonic() > ends + _STOOD_STILL_SECONDS:
                # This process was frozen or its loop blocked, so the hook has not had its time.
                await asyncio.wait([task], timeout=seconds)
        finally:
            task.cancel()
        if not task.done():
            raise TimeoutError(f"it gave no answer within {seconds:g} s")
        if task.cancelled():
            raise RuntimeError("it was cancelled")
        return task.result()

    async def _ask(self, hook: Callable[[Any, Any], Any], call: Call) -> Any:
        seconds = min(HOOK_SECONDS, call.tool.timeout)
        context: Context = Context(call, self._surroundings, seconds)
        return await self.run_hook(hook, seconds, call.seat, context, call.fresh_args())

    async def _call(self, hook: Callable[..., Any], seat: Seat | None, given: tuple[Any, ...]) -> Any:
        try:
            answer = hook(*given) if is_async(hook) else await self._threads.run(seat, hook, *given)
            answer = await answer if inspect.isawaitable(answer) else answer
            while isinstance(answer, UNFINISHED):
                answer = await answer
            return answer
        except BaseException as error:
            if isinstance(error, Exception | asyncio.CancelledError | GeneratorExit):
                raise
            raise RuntimeError(f"it raised {error!r}") from error

    def _failed(self, call: Call, hook: str, error: Exception) -> Outcome:
        known = self._judge.recognised(error)
        if known is None:
            log.error("The %s hook of %s failed, so the call is denied.", hook, call.name, exc_info=error)
            outcome = outcome_for("policy_failed")
        else:
            outcome = self._judge.refusal(call.tool, known)
            outcome.decision, outcome.reason = "deny", "policy_refused"
        release_frames(error)
        return outcome


def _yes_or_no(answer: object) -> bool:
    if not isinstance(answer, bool):
        raise TypeError(f"it must return True or False, not a {type(answer).__name__}")
    return answer
