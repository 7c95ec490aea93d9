"""Answering from a stored record: what this caller may see of it now, and settling it if it is unknown."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.redaction import Redactor

from .auditing import ending_event
from .calls import Call
from .gate import Gate, barred
from .ledger import Ledger, LedgerDown, Seen
from .outbox import Outbox
from .outcomes import outcome_for
from .policy import Policy

_NOT_PERMITTED = (Code.UNAUTHENTICATED, Code.FORBIDDEN, Code.TOOL_NOT_ALLOWED)


@dataclass
class Recall:
    gate: Gate
    policy: Policy
    ledger: Ledger
    outbox: Outbox
    redactor: Redactor
    clock: Callable[[], float]

    async def outcome(self, call: Call, seen: Seen) -> Outcome:
        """`call` has the same tool and arguments as the record."""
        # A hook takes time, so repeats beyond their tenant's share run none.
        crowded = call.seat is None and seen.id != call.record_id
        if seen.state == "unknown" and not (crowded or seen.revoked or barred(call.caller, call.tool)):
            seen = await self._reconcile(call, seen)
        outcome = seen.outcome()
        if outcome.code != Code.OK and outcome.reason != "tool_error":
            return outcome

        # What a tool said goes only to a caller who is authorized now.
        if seen.revoked:
            refusal: Outcome | None = outcome_for(seen.revoked)
        elif call.refusal and (
            call.refusal.code in _NOT_PERMITTED or (call.tool.authorize and not call.hash)
        ):
            refusal = call.refusal
        elif crowded and call.tool.authorize:
            refusal = outcome_for("busy")
        else:
            refusal = await self.policy.authorize(call)
        if refusal is None:
            return outcome
        if not seen.head.get("write"):
            return refusal
        # The code and effect of a write outrank the refusal: `none` would be a lie.
        outcome.value, outcome.message = b"", "Its result is withheld from this session."
        return outcome

    async def outcome_of_earlier(self, asker: Call, seen: Seen) -> Outcome:
        """For a built-in call that names an earlier one."""
        if "tool" not in seen.head:
            return seen.outcome()
        call, request = copy.copy(asker), seen.request
        arguments = request["arguments"] if request else seen.head.get("args", "")
        self.gate.recall(call, seen.head["tool"], request, arguments, self.clock())
        return await self.outcome(call, seen)

    def audit_ending(self, request: dict[str, Any], ended: Seen) -> None:
        """For a write that another call has ended. Its id is the same however often that is told."""
        self.outbox.add(ending_event(request, ended.outcome(), self.clock(), self.redactor))

    async def _reconcile(self, call: Call, seen: Seen) -> Seen:
        request = seen.request
        if request is None or call.tool.reconcile is None:
            return seen
        # The backend knows the write by its first call's key.
        first = copy.copy(call)
        first.original, first.subject = request, request["call_id"]
        if found := await self.policy.reconcile(first):
            with suppress(LedgerDown):
                shard = self.ledger.shard(call.caller.spread)
                settled = await self.ledger.settle(shard, seen.id, call, found, request["arguments"])
                if seen.id != call.record_id:
                    self.audit_ending(request, settled)
                settled.replay = seen.replay
                return settled
        return seen
