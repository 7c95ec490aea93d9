"""The path of a call, from its record to its answer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from toolbus_schemas.bus import Publisher, Record
from toolbus_schemas.catalog import Builtin
from toolbus_schemas.events import Outcome
from toolbus_schemas.framing import Rejected

from .approvals import approval_request
from .auditing import call_event, rejection_event
from .calls import Call
from .context import Surroundings
from .gate import Gate
from .hints import Hints
from .judging import Judge, release_frames
from .ledger import Ledger, LedgerDown, Seen, Verdict
from .observer import Observer
from .outbox import Outbox
from .outcomes import outcome_for
from .policy import HOOK_SECONDS, Policy
from .recall import Recall
from .runner import Execution, Runner
from .seats import Seats
from .threads import Threads
from .toolbox import Toolbox
from .tracing import join_trace
from .waits import Leaving, Waits

log = logging.getLogger("toolbus")


@dataclass
class Pipeline:
    toolbox: Toolbox
    surroundings: Surroundings
    gate: Gate
    seats: Seats
    policy: Policy
    ledger: Ledger
    judge: Judge
    threads: Threads
    recall: Recall
    publisher: Publisher
    outbox: Outbox
    hints: Hints
    observer: Observer
    group: str
    waits: Waits = field(default_factory=Waits)
    running: dict[str, Execution] = field(default_factory=dict)  # by owner token
    serving: dict[Call, asyncio.Task[None]] = field(default_factory=dict)
    errands: set[asyncio.Task[None]] = field(default_factory=set)  # hooks and answers beside a call's task

    def __post_init__(self) -> None:
        self.clock, self._loop = self.surroundings.clock, asyncio.get_running_loop()
        self._runner = Runner(
            self.surroundings,
            self.judge,
            self.threads,
            lambda *late: self._spawn(self._answer_overdue(*late)),
        )

    def take(self, records: Sequence[Record]) -> None:
        """Pass records through the gate, and give each call a task.

        A step is done for all of them before the next begins, which keeps its code in the CPU's caches.
        """
        now = self.clock()
        calls = [call for record in records if (call := self._authenticate(record, now))]
        for call in calls:
            call.context.run(join_trace, call, self.group)
        for call in calls:
            call.context.run(self.gate.check, call, now)
        for call in calls:
            call.owner = self.ledger.new_owner()
            self.serving[call] = self._loop.create_task(self._serve(call), context=call.context)

    def tool_in(self, task: asyncio.Task[Any]) -> str | None:
        """The tool whose handler runs in a task. Another thread may ask."""
        return next((e.call.tool.name for e in self.running.copy().values() if e.handles_in(task)), None)

    def _authenticate(self, record: Record, now: float) -> Call | None:
        try:
            return self.gate.authenticate(record, now)
        except Rejected as rejected:
            reason = rejected.reason
        except Exception:
            # One record must not stop the executor, which would meet it again at its next start.
            log.exception("The executor failed to read a record.")
            reason = "malformed"
        self.outbox.dead_letter(rejection_event(record, reason, now), record)
        self.hints.send(record.value or b"", reason)
        self.observer.rejected(reason)
        return None

    async def _serve(self, call: Call) -> None:
        try:
            self._seat(call)
            if call.name == Builtin.RESUME and call.hash and await self._resume(call):
                return
            if not call.refusal and (call.seat is None or call.seat.queued):
                await self._await_turn(call)
            if call.tool.authorize and not call.refusal:
                call.refusal = await self.policy.authorize(call)
            await self._see_through(call)
        except LedgerDown:
            # Another executor may have run this very write, and there is no way to know.
            changes = call.tool.write or call.name == Builtin.RESUME
            refusal = call.refusal if call.refusal_stands and not changes else None
            self._answer(call, refusal or outcome_for("write_no_ledger" if changes else "no_ledger"))
        except Leaving:
            pass
        except Exception, asyncio.CancelledError:
            # Whatever went wrong, an unanswered record would hold back its partition's offset for good.
            if self.surroundings.closing:
                raise
            log.exception("The executor failed on a call to %s.", call.tool.name)
            self._answer(call, outcome_for("error" if call.tool.effect == "read" else "write_error"))
        finally:
            del self.serving[call]
            if call.seat:
                call.seat.release()

    def _seat(self, call: Call) -> None:
        """A refused call needs one too, since it may have to wait for the write that it repeats."""
        if call.seat:
            call.seat.release()
        call.seat = self.seats.take(call.caller.tenant, call.caller.kind, call.tool, call.weight)

    async def _see_through(self, call: Call) -> None:
        """Do as the ledger says, until the call has an answer."""
        if self.waits.leaving:
            raise Leaving
        verdict = await self._claim(call)
        while True:
            if verdict.kind in ("run", "rerun", "recover"):
                if time.monotonic() - call.renewed > self.ledger.lease / 2:
                    # This process stood still. The lease may be another's by now.
                    verdict = await self._claim(call)
                else:
                    verdict = await self._execute(call, verdict)
            elif verdict.kind == "stored":
                return
            elif verdict.kind == "wait":
                verdict = await self._wait(call, verdict.detail)
            elif verdict.seen:
                await self._answer_from_record(call, verdict.seen)
                return
            else:
                self._answer(call, outcome_for(f"{verdict.detail}_{verdict.kind}".lstrip("_")))
                return

    async def _claim(self, call: Call) -> Verdict:
        if call.seat and call.seat.queued and not call.refusal:
            await self._await_turn(call)
        while True:
            # A write that starts while Kafka is down could be neither answered nor audited.
            while call.tool.write and not call.refusal and not await self.publisher.reachable():
                if self._left(call) <= 0:
                    call.refusal = outcome_for("deadline")
                await asyncio.sleep(0.1)
            call.renewed = time.monotonic()
            verdict = Verdict.read(await self.ledger.claim(call))
            if verdict.kind != "ask":
                break
            call.terms, call.marks = None, verdict.marks
            call.contend()
            call.refusal = await self.policy.set_terms(call, verdict.detail)
        if verdict.kind == "wait":
            call.terms = call.marks = None  # what they rest on may change meanwhile
            if call.seat:
                call.seat.stand_aside()
        return verdict

    async def _wait(self, call: Call, on: str) -> Verdict:
        if call.seat is None and on != call.record_id:
            # Repeats of a running write could fill the executor. This one has joined it, and can ask later.
            return Verdict("seen", seen=await self.ledger.look(call, call.record_id))

        def ask() -> Awaitable[Verdict]:
            call.contend()
            return self._claim(call)

        # A resume is cancelled by the id of its request.
        own = (call.record_id, call.caller.record_id(call.subject or call.id))
        return await self.waits.until_changed(own, on, ask, call.arrived, self._left(call))

    async def _await_turn(self, call: Call) -> None:
        if call.seat is None or not await self.seats.turn(call.seat, self._left(call)):
            call.refusal = outcome_for("busy")
            call.refusal.retry_after = 1000

    async def _execute(self, call: Call, verdict: Verdict) -> Verdict:
        call.head = verdict.head
        if call.terms and not call.subject:
            call.subject = call.approval()[0].partition(".")[0]  # it has joined an approved request
        execution = self.running[call.owner] = Execution(self._runner, call, self.serving[call])
        try:
            doubt = None if verdict.kind == "run" else outcome_for("executor_lost")
            outcome = doubt if doubt and verdict.kind == "recover" else await execution.run(doubt)
            return await self._store(call, outcome)
        finally:
            del self.running[call.owner]
            if self.waits.anyone():
                self.waits.wake(call.record_id, *call.locks)

    async def _store(self, call: Call, outcome: Outcome, overdue: bool = False) -> Verdict:
        if call.tool.write:
            if outcome.effect == "unknown":
                outcome = await self.policy.reconcile(call) or outcome
            if call.terms or call.original:
                outcome.approval_id, outcome.approver = call.approval()
        encoded = outcome.encode()
        try:
            verdict = Verdict.read(await self.ledger.finish(call, outcome, encoded, overdue))
        except LedgerDown:
            # The caller need not wait for Redis, unless another executor may have run the write again.
            contested = call.tool.idempotent and outcome.effect == "none"
            self._answer(call, outcome_for("write_no_ledger") if contested else outcome)
            if not call.tool.write or overdue:
                return Verdict("stored")
            verdict = Verdict.read(await self.ledger.finish(call, outcome, encoded, patient=True))
        if verdict.kind == "stored":
            self._answer(call, outcome, encoded)
        elif verdict.seen:
            self._answer(call, verdict.seen.outcome())
            return Verdict("stored")
        return verdict

    async def _answer_overdue(self, call: Call, outcome: Outcome) -> None:
        with suppress(LedgerDown):
            await self._store(call, outcome, overdue=True)

    async def _answer_from_record(self, call: Call, seen: Seen) -> None:
        outcome = await self.recall.outcome(call, seen)
        if seen.head.get("approval") == call.record_id:
            outcome.replay = "stored"  # a request that is delivered again after its write has run
        elif seen.id != call.record_id:
            call.subject = call.subject or seen.id.partition(".")[0]
        elif seen.state == "pending" and call.terms and self.toolbox.on_approval:
            self._spawn(self._notify(self.toolbox.on_approval, seen))
        self._answer(call, outcome)

    async def _notify(self, hook: Callable[..., Any], seen: Seen) -> None:
        try:
            await self.policy.run_hook(hook, 6 * HOOK_SECONDS, None, approval_request(seen))
        except Exception as error:
            log.exception("The on_approval hook failed. The request waits all the same.")
            release_frames(error)

    async def _resume(self, call: Call) -> bool:
        """Turn a resume into the write that it names. True if there is none, and it has been answered."""
        call.subject = call.args.call_id
        seen = await self.ledger.look(call, call.caller.record_id(call.subject))
        if request := seen.request:
            call.resumed_in = call.run_id
            self.gate.recall(call, request["tool"], request, request["arguments"], self.clock())
            self._seat(call)
            return False
        if seen.state in ("absent", "running"):
            outcome = outcome_for("nothing_to_resume")
            outcome.effect = "unknown"
        else:
            seen.replay = "" if seen.id == call.record_id or "why" in seen.head else "stored"
            outcome = await self.recall.outcome_of_earlier(call, seen)
        self._answer(call, outcome)
        return True

    def _answer(self, call: Call, outcome: Outcome, encoded: bytes | None = None) -> None:
        """Publish the result and its audit event. A late outcome answers a second time."""
        # Replies can cross, and "unknown" must not follow what is known.
        if call.answered and (outcome.effect == "unknown" or call.answered == (outcome.code, outcome.effect)):
            return
        call.answered = (outcome.code, outcome.effect)
        seconds = time.perf_counter() - call.arrived
        event = call_event(call, outcome, self.clock(), seconds, self.surroundings.secrets.redactor)
        headers = call.trace.answer(call, outcome) if call.trace else ()
        self.outbox.answer(call, encoded or outcome.encode(), headers, event)
        self.observer.answered(call.tool.name, outcome.code, seconds)

    def _spawn(self, errand: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(errand)
        self.errands.add(task)
        task.add_done_callback(self.errands.discard)

    def _left(self, call: Call) -> float:
        return call.deadline / 1000 - self.clock()
