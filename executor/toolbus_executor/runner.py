"""The runner: one claimed call's handler, under its deadline."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.telemetry import end_span

from .calls import Call
from .context import Context, Surroundings
from .judging import Judge, release_frames
from .options import UNFINISHED
from .outcomes import outcome_for
from .threads import Threads
from .tracing import Trace

_GRACE_SECONDS = 0.2  # for an interrupted handler to unwind
_NEAR_SECONDS = 1  # twice the longest time between two calls of `watch`


@dataclass
class Runner:
    surroundings: Surroundings
    judge: Judge
    threads: Threads
    # Called when an interrupted handler has not returned, so that its caller can be answered meanwhile.
    on_overdue: Callable[[Call, Outcome], None]


@dataclass(slots=True)
class _Judged:
    outcome: Outcome


class Execution:
    """It runs in the call's own task, and returns only when the handler really has."""

    __slots__ = ("_context", "_pause", "_runner", "_stopped", "_task", "_timer", "call", "cancelled")

    def __init__(self, runner: Runner, call: Call, task: asyncio.Task[None]) -> None:
        self._runner, self.call, self._task = runner, call, task
        self._context: Context | None = None
        self._timer: asyncio.TimerHandle | None = None  # for the timeout, and then for being overdue
        self._pause: asyncio.Future[None] | None = None  # before the second attempt
        self._stopped = ""
        self.cancelled = False

    async def run(self, doubt: Outcome | None) -> Outcome:
        """`doubt` is the outcome of an earlier attempt that may have happened."""
        if (left := self._time_left()) <= 0:
            return doubt or outcome_for("deadline")
        attempt = partial(self._traced_attempt, self.call.trace) if self.call.trace else self._attempt
        outcome = await attempt(left)
        pause = outcome.retry_after
        if pause and outcome.effect == "unknown":
            # Only a second attempt can end the doubt, so it keeps time to run. The model must not try again.
            pause, outcome.retry_after = min(pause, int(self._time_left() * 500)), 0
        if outcome.code != Code.OK and self._may_retry(outcome):
            doubt = outcome if self.call.tool.write else None
            self._pause = self._task.get_loop().create_future()
            await asyncio.wait([self._pause], timeout=min(pause / 1000, self.call.tool.timeout))
            if self.cancelled:
                return doubt or outcome_for("stopped")
            self.call.args = self.call.fresh_args()
            outcome = await attempt(self._time_left())
        # A later error says nothing about the earlier attempt.
        return doubt if doubt and outcome.effect != "applied" else outcome

    def cancel(self) -> None:
        self.cancelled = True
        if self._pause:
            self._pause.cancel()
        self._stop("stopped")

    def watch(self) -> None:
        """Set the timeout's timer once it is near. Most handlers return long before, and never need one."""
        if self._context and not self._timer and (left := self._context.remaining) <= _NEAR_SECONDS:
            self._timer = self._task.get_loop().call_later(left, self._stop, "timeout")

    def handles_in(self, task: asyncio.Task[Any]) -> bool:
        return task is self._task and self._context is not None

    def _time_left(self) -> float:
        return self.call.deadline / 1000 - self._runner.surroundings.clock()

    def _may_retry(self, outcome: Outcome) -> bool:
        call, tool = self.call, self.call.tool
        if self.cancelled or call.answered or self._time_left() <= outcome.retry_after / 1000 + 0.005:
            return False
        if tool.concurrency and call.seat and call.seat.holders > 1:
            return False  # a thread that hangs still counts
        if tool.write:
            return tool.idempotent and outcome.effect == "unknown"
        return tool.effect == "read" and outcome.code in (Code.TIMEOUT, Code.RETRYABLE)

    async def _traced_attempt(self, trace: Trace, left: float) -> Outcome:
        with trace.executing(self.call) as span:
            outcome = await self._attempt(left)
            end_span(span, outcome.code, outcome.effect)
        return outcome

    async def _attempt(self, left: float) -> Outcome:
        runner, call, tool = self._runner, self.call, self.call.tool
        seconds = min(tool.timeout, left)
        self._stopped = ""
        context = self._context = Context(call, runner.surroundings, seconds)
        if seconds <= _NEAR_SECONDS:
            self.watch()
        try:
            value = await (self._in_thread(context) if tool.plain else tool.handler(context, call.args))
            while isinstance(value, UNFINISHED):
                value = await value
        except BaseException as error:
            if isinstance(error, GeneratorExit) or runner.surroundings.closing:
                raise
            outcome = runner.judge.raised(tool, error, self._stopped)
            release_frames(error)
            return outcome
        finally:
            self._context = None
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if self._task.cancelling() and not runner.surroundings.closing:
                await self._forget_cancellation()
        return value.outcome if type(value) is _Judged else runner.judge.returned(tool, value)

    async def _forget_cancellation(self) -> None:
        """It was meant for the handler, and must not strike while the outcome is being stored."""
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        while self._task.uncancel():
            pass

    async def _in_thread(self, context: Context) -> Any:
        call = self.call
        future = self._runner.threads.run(call.seat, self._handle_and_judge, context, call.args)
        if not call.tool.write:
            value = await future
        else:
            try:
                value = await asyncio.shield(future)
            except asyncio.CancelledError:
                if self._runner.surroundings.closing:
                    raise
                # A thread cannot be interrupted, so the write keeps its lease and locks until it returns.
                value = await future
        return await value if inspect.isawaitable(value) else value

    def _handle_and_judge(self, context: Context, args: Any) -> Any:
        """In the handler's thread, since a row or a cursor may read its database only now."""
        tool = self.call.tool
        value = tool.handler(context, args)
        if isinstance(value, BaseModel) or inspect.isawaitable(value):
            return value  # the loop judges many in a row, at a fraction of the cost
        return _Judged(self._runner.judge.returned(tool, value))

    def _stop(self, cause: str) -> None:
        if self._context is None or self._stopped:
            return
        self._stopped, self._context.cancelled = cause, True
        self._task.cancel()
        tool = self.call.tool
        # An idempotent write can still end well, by returning late or by running again.
        grace = max(self._time_left(), 0) if tool.idempotent and cause == "timeout" else 0
        outcome = outcome_for(f"write_{cause}" if tool.write else cause)
        if self._timer:
            self._timer.cancel()
        self._timer = self._task.get_loop().call_later(
            grace + _GRACE_SECONDS, self._runner.on_overdue, self.call, outcome
        )
