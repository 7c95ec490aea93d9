"""A run: the agent loop for one user request."""

import asyncio
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from toolbus import providers
from toolbus.results import Result, Round
from toolbus.sessions import Session
from toolbus_schemas.catalog import BUILTIN_PREFIX, Builtin, ToolInfo
from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.ids import CALL_ID, MAX_DEADLINE_SECONDS, MAX_ID_CHARS, check_id, tag_of
from toolbus_schemas.text import visible

from .catalogs import Catalogs
from .encoding import Arguments, encode_arguments
from .renewal import Refresh, is_due, renewed
from .requests import ask, new_flight, value_of
from .rounds import Occurrences, RoundOrder
from .transport import Flight, Transport

log = logging.getLogger("toolbus")

_USUAL_TOOL_SECONDS = 30
_SPARE_SECONDS = 15  # enough for another executor to take over from one that died
_POLL_SECONDS = 15
_SILENT = "No executor has said yet what became of the call."
_ANSWER_SECONDS = 2  # for an answer that needs no handler


def _default_seconds(tool_seconds: float) -> float:
    """Time for two attempts."""
    return min(2 * tool_seconds + _SPARE_SECONDS, MAX_DEADLINE_SECONDS)


def _learning_seconds(timeout: float | None, wait: float | None) -> float:
    """How long a call waits to learn of its tool, on which its default deadline rests."""
    if timeout is not None:
        return min(timeout, 2)
    return _SPARE_SECONDS if wait is None else min(max(wait, 2), _SPARE_SECONDS)


class Run:
    def __init__(
        self, transport: Transport, catalogs: Catalogs, session: Session, run_id: str, refresh: Refresh | None
    ) -> None:
        self.id, self.session = run_id, session
        self._transport, self._catalogs, self._refresh = transport, catalogs, refresh
        self._rounds: dict[str, tuple[RoundOrder, Occurrences]] = {}
        self._queued: dict[Flight, asyncio.Task[None]] = {}
        # Calls that have to wait for a new envelope or the catalog go on in the order they came.
        self._line = asyncio.Lock()
        self._in_line = 0
        self._learning = 0.0  # seconds so far
        self._renew_from = 0.0

    async def call(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        step: str | None = None,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        wait: float | None = None,
    ) -> Result:
        """Call a tool with a dict or JSON text.

        step: the round that the call belongs to. Without one, it is a round of its own.
        idempotency_key: the host's own key for a write, remembered for 24 hours after its last use.
        timeout: seconds until the deadline. By default, twice the tool's timeout and 15 s.
        wait: give PENDING after this many seconds, and let the call go on.
        """
        if self._in_line or self._refresh or tool not in self._catalogs.known:
            await self._prepare([tool], timeout, wait)
        occurrences = None if step is None else self._round(step)[1]
        flight = self._launch(tool, arguments, step, occurrences, idempotency_key, timeout, wait)
        if step is None and wait is None:
            return Result(flight.call_id, await flight.outcome)
        return (await self._collect([flight], wait))[0]

    async def dispatch(
        self,
        response: Any,
        *,
        step: str | None = None,
        timeout: float | None = None,
        wait: float | None = None,
    ) -> Round:
        """Run the calls in a provider's response. Give a `step` to make dispatching it again harmless."""
        proposal = providers.read_response(response)
        step = os.urandom(8).hex() if step is None else step
        calls = [(call.name, call.arguments) for call in proposal.calls]
        results = await self.call_all(calls, step=step, timeout=timeout, wait=wait)
        return Round(step, results, proposal.messages(results))

    async def call_all(
        self,
        calls: Sequence[tuple[str, Arguments]],
        *,
        step: str,
        timeout: float | None = None,
        wait: float | None = None,
    ) -> list[Result]:
        """Run (tool, arguments) pairs as one whole round. Running the same round again is harmless."""
        await self._prepare([name for name, _ in calls], timeout, wait)
        occurrences = Occurrences()
        flights = [
            self._launch(name, arguments, step, occurrences, None, timeout, wait) for name, arguments in calls
        ]
        return await self._collect(flights, wait)

    async def tools(self, format: str) -> list[dict[str, Any]]:
        """What this session may call, for openai, openai-responses, anthropic, gemini or bedrock."""
        return (await self._catalogs.of(await self._fresh_session())).definitions(format)

    async def catalog(self) -> list[ToolInfo]:
        """What this session may call, with each tool's full schema and effect."""
        return list((await self._catalogs.of(await self._fresh_session())).tools)

    async def result(self, call_id: str, *, wait: float | None = None) -> Result:
        """What became of a call of this session. It waits for one that is running, or `wait` seconds."""
        return await self._await_outcome(call_id, math.inf if wait is None else wait, decision=False)

    async def cancel(self, call_id: str) -> Result:
        """Stop a call or withdraw its approval request. The result says what became of the call."""
        return await self._ask_after(Builtin.CANCEL, call_id, {})

    async def resume(self, call_id: str, *, wait: float = 0, timeout: float | None = None) -> Result:
        """Run a call once it is approved. `wait` is how many seconds to wait for the decision."""
        _check_call_id(call_id)
        if wait:
            await self._await_outcome(call_id, wait, decision=True)
        await self._fresh_session()
        if timeout is None:
            await self._catalogs.learn(self.session, _SPARE_SECONDS)
            writes = (tool.timeout for tool in self._catalogs.known.values() if tool.effect != "read")
            timeout = _default_seconds(max(writes, default=_USUAL_TOOL_SECONDS))
        arguments = {"call_id": call_id}
        result = await ask(
            self._transport,
            self.session,
            Builtin.RESUME,
            arguments,
            run_id=self.id,
            seconds=timeout,
            reads=False,
        )
        result.call_id = call_id
        return result

    def _launch(
        self,
        name: str,
        arguments: Arguments,
        step: str | None,
        occurrences: Occurrences | None,
        host_key: str | None,
        timeout: float | None,
        wait: float | None,
    ) -> Flight:
        transport, tool = self._transport, self._catalogs.known.get(name)
        if tool is None:
            # A model must not reach a built-in call by naming it.
            name = visible(f"?{name}" if name.startswith(BUILTIN_PREFIX) else name, MAX_ID_CHARS)
        else:
            name = tool.name
            if transport.clock() > self._catalogs.stale_at[name]:
                self._catalogs.refresh(self.session, name)
        reads, raw = tool is not None and tool.effect == "read", encode_arguments(arguments)
        if host_key is not None:
            key = check_id("idempotency_key", host_key)
        else:
            key = "0" if reads or occurrences is None else str(occurrences.next(name, raw))
        seconds = (
            _default_seconds(tool.timeout if tool else _USUAL_TOOL_SECONDS) if timeout is None else timeout
        )

        order = None if step is None else self._round(step)[0]
        before = order.ahead_of(reads) if order else ()
        if before and timeout is None:
            queued_for = max(flight.deadline for flight in before) / 1000 - transport.clock()
            seconds = min(seconds + max(queued_for, 0), MAX_DEADLINE_SECONDS)
        placement = (host_key is not None, wait is not None, reads, key, step or "")
        flight = new_flight(transport, self.session, self.id, name, raw, seconds, reads, placement)
        if order:
            order.add(flight)
        if before:
            self._queued[flight] = asyncio.create_task(self._send_after(flight, before))
            self._queued[flight].add_done_callback(lambda _: self._queued.pop(flight))
        else:
            transport.send(flight, self.session)
        return flight

    async def _send_after(self, flight: Flight, before: Iterable[Flight]) -> None:
        await asyncio.wait([earlier.outcome for earlier in before])
        try:
            session = await self._fresh_session()
            if not (flight.withdrawn or self._transport.closed):
                # Even if it is late: only the fleet knows whether its step has run before.
                late = int((self._transport.clock() + _ANSWER_SECONDS) * 1000)
                flight.deadline = max(flight.deadline, late)
                self._transport.send(flight, session)
                return
        except Exception, SystemExit:
            log.exception("A call that waited for its turn in the round could not be sent.")
        flight.outcome.set_result(not_sent())

    async def _collect(self, flights: list[Flight], wait: float | None) -> list[Result]:
        try:
            if flights:
                await asyncio.wait([flight.outcome for flight in flights], timeout=wait)
        except asyncio.CancelledError:
            for flight in flights:
                flight.withdrawn = True
            raise
        for flight in self._queued.keys() & flights:
            self._transport.owe(self._queued[flight])
        return [
            Result(f.call_id, f.outcome.result() if f.outcome.done() else _pending(f.reads)) for f in flights
        ]

    def _round(self, step: str) -> tuple[RoundOrder, Occurrences]:
        if step not in self._rounds:
            self._rounds[check_id("step", step)] = (RoundOrder(), Occurrences())
        return self._rounds[step]

    async def _prepare(self, tools: list[str], timeout: float | None, wait: float | None) -> None:
        self._transport.require_own_loop()
        self._in_line += 1
        came, learned = self._transport.loop.time(), self._learning
        try:
            async with self._line:
                # The wait of those ahead for the catalog was this call's too.
                waited = min(self._learning - learned, self._transport.loop.time() - came)
                await self._renew()
                if not all(tool in self._catalogs.known for tool in tools):
                    began = self._transport.loop.time()
                    await self._catalogs.learn(self.session, _learning_seconds(timeout, wait) - waited)
                    self._learning += self._transport.loop.time() - began
        finally:
            self._in_line -= 1

    async def _fresh_session(self) -> Session:
        await self._prepare([], None, None)
        return self.session

    async def _renew(self) -> None:
        now = self._transport.clock()
        if not (self._refresh and is_due(self.session, now)) or now < self._renew_from:
            return
        session = await renewed(self.session, self._refresh)
        if self.session._claims.untrusted and not session._claims.untrusted:
            # The fleet remembers the mark only from an envelope that it has seen.
            shown = await ask(self._transport, self.session, Builtin.TOOLS, {}, seconds=_ANSWER_SECONDS)
            if shown.code in (Code.TIMEOUT, Code.RETRYABLE):
                self._renew_from = self._transport.clock() + _ANSWER_SECONDS  # or all in line would try too
                return
        self.session = session

    async def _await_outcome(self, call_id: str, seconds: float, decision: bool) -> Result:
        ends = self._transport.loop.time() + seconds
        while True:
            poll = min(max(ends - self._transport.loop.time(), 0), _POLL_SECONDS)
            asking = self._ask_after(Builtin.RESULT, call_id, {"wait": poll, "decision": decision})
            try:
                async with asyncio.timeout_at(ends + _ANSWER_SECONDS if ends < math.inf else None) as limit:
                    result = await asking
            except TimeoutError:
                if not limit.expired():
                    raise  # from `refresh`
                return Result(call_id, Outcome(Code.PENDING, "unknown", reason="no_answer", message=_SILENT))
            undecided = decision and result.code == Code.APPROVAL_REQUIRED and result.reason != "approved"
            if not (result.code == Code.PENDING or undecided) or self._transport.loop.time() >= ends:
                return result

    async def _state(self, call_id: str) -> Result:
        """`result` with no wait for the call, but with patience for a fleet that is slow to answer."""
        return await self._ask_after(Builtin.RESULT, call_id, {"wait": 0, "decision": False})

    async def _withdraw(self, call_id: str) -> Result:
        """`cancel`, which raises `Refused` if the fleet has not taken it, and might at another try."""
        answer = await self._question(Builtin.CANCEL, call_id, {})
        if answer.reason == "other_session":
            return answer
        return Result(call_id, Outcome.from_value(value_of(answer)))

    async def _question(self, name: Builtin, call_id: str, more: dict[str, Any]) -> Result:
        if tag_of(_check_call_id(call_id)) != self.session._tag:
            # The fleet would find no such call in this session, and say that it never happened.
            message = "That call is of another session. Issue this one with the same session_id."
            return Result(
                call_id, Outcome(Code.NOT_FOUND, "unknown", reason="other_session", message=message)
            )
        arguments = {"call_id": call_id, **more}
        return await ask(self._transport, await self._fresh_session(), name, arguments, run_id=self.id)

    async def _ask_after(self, name: Builtin, call_id: str, more: dict[str, Any]) -> Result:
        answer = await self._question(name, call_id, more)
        if answer.ok:
            return Result(call_id, Outcome.from_value(answer.value))
        # The question went unanswered, which says nothing about the call.
        code = (
            Code.OUTCOME_UNKNOWN
            if answer.code in (Code.TIMEOUT, Code.RETRYABLE, Code.RATE_LIMITED)
            else answer.code
        )
        return Result(call_id, Outcome(code, "unknown", reason=answer.reason, message=answer.message))


def _check_call_id(call_id: str) -> str:
    if not CALL_ID.fullmatch(call_id):
        raise ValueError("That is not the call_id of a result. A provider's id for a call will not do.")
    return call_id


def not_sent() -> Outcome:
    return Outcome(Code.CANCELLED, reason="not_sent", message="The call was not sent.")


def _pending(reads: bool) -> Outcome:
    message = "The call has not finished yet."
    return Outcome(Code.PENDING, "none" if reads else "unknown", reason="pending", message=message)
