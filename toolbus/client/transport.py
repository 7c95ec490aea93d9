"""Sends sealed calls, and matches the results that come back to them."""

import asyncio
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.trace import Span, Tracer

from toolbus.sessions import Session
from toolbus_schemas import topics
from toolbus_schemas.bus import BusError, Headers, Publisher, Record, Tail
from toolbus_schemas.codes import Code
from toolbus_schemas.events import HINT, HINTS, Outcome, encode_call, open_result
from toolbus_schemas.framing import Rejected
from toolbus_schemas.telemetry import end_span, headers_of, sender_of, start_messaging_span

log = logging.getLogger("toolbus")

_SLICE = 64  # results between yields, so that callers send their next calls meanwhile
_GRACE_MS = 1000  # after the deadline, for the executor's own answer to arrive
_SWEEP_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class Flight:
    """One call, from when it has an id until it has an outcome."""

    call_id: str
    deadline: int
    run_id: str
    tool: str
    body: bytes
    reads: bool  # known to change nothing
    outcome: asyncio.Future[Outcome]
    session: Session | None = None  # set when it is sent
    delivery: asyncio.Future[bool] | None = None
    span: Span | None = None
    hint: str = ""
    withdrawn: bool = False  # before its turn came


class Transport:
    def __init__(
        self,
        publisher: Publisher,
        tail: Tail,
        fleet: str,
        partitions: int,
        tracer: Tracer,
        clock: Callable[[], float],
    ) -> None:
        self.clock, self.loop = clock, asyncio.get_running_loop()
        self._publisher, self._tail, self._tracer = publisher, tail, tracer
        self._topic, self._partitions = topics.calls(fleet), partitions
        self._flights: dict[bytes, Flight] = {}
        self.hinted: dict[str, float] = {}  # when each cause was last logged
        self._owed: set[asyncio.Task[None]] = set()
        self.closed = False
        self.on_tool_changed: Callable[[str], None] = lambda name: None
        self._tasks = [
            asyncio.create_task(work) for work in (self._receive(), self._sweep(), self._watch_topic())
        ]

    def require_own_loop(self) -> None:
        """From another, a write would go out, and its caller never hear of it."""
        if asyncio.get_running_loop() is not self.loop:
            raise RuntimeError(
                "This client belongs to the event loop that opened it. Open one here, or use BlockingClient."
            )

    def send(self, flight: Flight, session: Session) -> None:
        if self.closed:
            raise RuntimeError("The client is closed.")
        key, call_id = session._claims.sid.encode(), flight.call_id.encode()
        partition = zlib.crc32(key) % self._partitions
        value = encode_call(
            session._envelope,
            session._key,
            call_id,
            flight.run_id,
            flight.tool,
            self._tail.partition,
            flight.body,
        )
        flight.session = session
        self._flights[call_id] = flight
        headers = self._trace(flight, partition)
        flight.delivery = self._publisher.send(
            self._topic, partition, key, value, headers, flight.deadline / 1000
        )

    def owe(self, sending: asyncio.Task[None]) -> None:
        """A call that is PENDING to its caller still waits here for its turn."""
        self._owed.add(sending)
        sending.add_done_callback(self._owed.discard)

    async def send_owed(self) -> None:
        if self._owed:
            await asyncio.wait(self._owed)

    async def close(self) -> None:
        self.closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        for flight in list(self._flights.values()):
            self._land(flight, _silence(flight, "The client was closed before the answer came."))

    def _trace(self, flight: Flight, partition: int) -> Headers:
        context = trace.get_current_span().get_span_context()
        # Under a parent that is not sampled, no span of ours would be either.
        if context.trace_flags.sampled or not context.is_valid:
            span = start_messaging_span(self._tracer, "send", self._topic, partition, flight.call_id)
            context = span.get_span_context()
            if span.is_recording():
                flight.span = span
        return headers_of(context)

    async def _receive(self) -> None:
        while True:
            for record in await self._tail.fetch(_SLICE):
                # Replicas that share the partition see each other's results.
                if flight := self._flights.get(record.key or b""):
                    try:
                        self._read(flight, record)
                    except Rejected:
                        continue  # anyone who can write to the topic could have sent it
            await asyncio.sleep(0)

    def _read(self, flight: Flight, record: Record) -> None:
        raw, session = record.value or b"", flight.session
        assert session is not None
        if raw.startswith(HINT.frame):
            self._take_hint(flight, HINT.decode(raw)["cause"])
            return
        outcome = open_result(session._envelope, session._key, record.key or b"", raw)
        if outcome.reason == "tool_changed":
            self.on_tool_changed(flight.tool)
        if flight.span:
            parent = trace.set_span_in_context(sender_of(record.headers) or flight.span)
            start_messaging_span(
                self._tracer, "process", record.topic, record.partition, flight.call_id, parent
            ).end()
        self._land(flight, outcome)

    def _take_hint(self, flight: Flight, cause: str) -> None:
        """It is unsealed, so the call goes on waiting for a real answer."""
        if cause not in HINTS:
            return
        flight.hint = cause
        if self.loop.time() - self.hinted.get(cause, -60) >= 10:
            self.hinted[cause] = self.loop.time()
            log.error("An executor says that it cannot authenticate our calls (%s): %s.", cause, HINTS[cause])

    def _land(self, flight: Flight, outcome: Outcome) -> None:
        del self._flights[flight.call_id.encode()]
        if flight.span:
            end_span(flight.span, outcome.code, outcome.effect)
        if not flight.outcome.done():
            flight.outcome.set_result(outcome)

    async def _sweep(self) -> None:
        """One timer for all deadlines costs far less than one for each call."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            if refusals := self._publisher.refusals:
                for flight in list(self._flights.values()):
                    if flight.delivery and (cause := refusals.get(flight.delivery)):
                        self._land(flight, _refused(flight, cause))
            limit = self.clock() * 1000 - _GRACE_MS
            for flight in [flight for flight in self._flights.values() if flight.deadline < limit]:
                self._land(flight, _silence(flight, "No executor answered before the deadline."))

    async def _watch_topic(self) -> None:
        while True:
            await asyncio.sleep(60)
            with suppress(BusError):
                self._partitions = await self._publisher.partitions(self._topic)


def _refused(flight: Flight, cause: str) -> Outcome:
    message = f"The call was refused on its way. {cause}"
    if flight.reads:
        return Outcome(Code.RETRYABLE, "none", reason="kafka_refused", message=message)
    # An earlier attempt may be stored, or an earlier call have made this write. Only the fleet knows.
    return Outcome(Code.OUTCOME_UNKNOWN, "unknown", reason="kafka_refused", message=message)


def _silence(flight: Flight, message: str) -> Outcome:
    if flight.hint:
        message += f" It may be that {HINTS[flight.hint]}."
    if flight.reads:
        return Outcome(Code.TIMEOUT, "none", reason="no_answer", message=message)
    return Outcome(Code.OUTCOME_UNKNOWN, "unknown", reason="no_answer", message=message)
