"""The ledger: all that the fleet remembers. The decisions are in lua/; this asks for them."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import orjson

from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.ids import times_of

from ..calls import Call
from .batcher import Batcher, LedgerDown
from .replies import Seen, Verdict, packed
from .store import Store

__all__ = ["Batcher", "Ledger", "LedgerDown", "Seen", "Verdict", "begin_epoch"]

VERSION = 1  # of the keys and of what they hold
_READ_RETENTION_MS = 60_000  # after the deadline, past which a second delivery runs nothing anyway
# Answers that say nothing about the data, and so are not cached.
_PASSING = {Code.TIMEOUT, Code.RETRYABLE, Code.TOOL_FAILED, Code.CANCELLED, Code.RATE_LIMITED}
# Refusals of what the model wrote. They count against its budget.
_MISTAKES = {Code.INVALID_ARGS, Code.TOOL_NOT_ALLOWED, Code.FORBIDDEN, Code.NOT_FOUND}


def key_prefix(fleet: str, shard: int) -> str:
    return f"{fleet}:{VERSION}:{{{shard}}}:"


class Ledger:
    def __init__(
        self,
        store: Store,
        fleet: str,
        lease: float,
        clock: Callable[[], float],
        timed: Callable[[float], None],
    ) -> None:
        self.id = os.urandom(6).hex()
        self.lease = lease
        self.shards = [Batcher(store, key_prefix(fleet, n), lease, clock, timed) for n in range(store.shards)]
        self._clock = clock
        self._owners = count()

    def new_owner(self) -> str:
        return f"{self.id}{next(self._owners):x}"

    def shard(self, spread: int) -> Batcher:
        return self.shards[spread % len(self.shards)]

    def ask(
        self, shard: Batcher, op: str, body: bytes = b"", patience: float = 25, **fields: Any
    ) -> asyncio.Future[Any]:
        """One of the operations in builtins.lua or upkeep.lua, tried for `patience` seconds."""
        return shard.submit({"op": op, **fields}, self._clock() + patience, body)

    def claim(self, call: Call) -> asyncio.Future[Any]:
        op: dict[str, Any] = {
            "op": "claim",
            "call": call.id,
            "owner": call.owner,
            "who": call.caller.who,
            "tool": call.tool.rules,
            "run": call.resumed_in or call.run_id,
            "deadline": call.deadline,
        }
        body = request = b""
        if call.hash:
            op["hash"] = call.hash
        if call.step and not call.resumed_in:
            op["step"] = call.step
        if call.refusal:
            op["refused"], op["counted"] = True, call.refusal.code in _MISTAKES
            body = call.refusal.encode()
        if call.tool.write:
            op |= call.write_fields()
            request = call.request()
        elif not call.keep:
            op["retain"] = max(_READ_RETENTION_MS, int(call.tool.cache * 1000))
        # A refused read needs no record to be true, so it does not wait for Redis.
        give_up = 0 if call.refusal and not call.tool.write else call.deadline / 1000
        return self.shard(call.caller.spread).submit(op, give_up, body, request)

    def finish(
        self, call: Call, outcome: Outcome, encoded: bytes, overdue: bool = False, patient: bool = False
    ) -> asyncio.Future[Any]:
        op: dict[str, Any] = {
            "op": "finish",
            "id": call.record_id,
            "owner": call.owner,
            "effect": outcome.effect,
        }
        if call.tool.cache and outcome.code not in _PASSING:
            op["firm"] = True
        if call.tool.authorize:
            # Whoever asks after this call later has to pass the same hook.
            op["args"] = call.canonical.decode()
        if overdue:
            op["overdue"] = True
        if outcome.effect == "unknown":
            op["reason"] = outcome.reason
        request = self._restorable(call, op, with_request=outcome.effect == "unknown")
        give_up = math.inf if patient else call.deadline / 1000
        return self.shard(call.caller.spread).submit(op, give_up, packed(encoded), request)

    def renew(self, call: Call) -> asyncio.Future[Any]:
        op = {"op": "renew", "id": call.record_id, "owner": call.owner}
        request = self._restorable(call, op, with_request=True)
        return self.shard(call.caller.spread).submit(op, 0, b"", request)

    async def look(self, asker: Call, record_id: str, follow: bool = True) -> Seen:
        op = {"op": "look", "id": record_id, "follow": follow, "who": asker.caller.who}
        return Seen.read(await self.shard(asker.caller.spread).submit(op, asker.deadline / 1000))

    async def ask_after(self, asker: Call, call_id: str, cancel: bool) -> Verdict:
        sent, deadline = times_of(call_id)
        fields: dict[str, Any] = {
            "id": asker.caller.record_id(call_id),
            "sent": sent,
            "deadline": deadline,
            "cancel": cancel,
        }
        return Verdict.read(await self.ask(self.shard(asker.caller.spread), "ask_after", b"", **fields))

    async def settle(
        self, shard: Batcher, record_id: str, by: Call, outcome: Outcome, arguments: str
    ) -> Seen:
        fields: dict[str, Any] = {"effect": outcome.effect, "args": arguments}
        return Seen.read(
            await self.ask(shard, "settle", outcome.encode(), id=record_id, call=by.id, **fields)
        )

    async def roster(self) -> list[set[str]]:
        """The tool names of each kind of executor that is taking calls."""
        return [set(orjson.loads(names)) for names in await self.ask(self.shards[0], "roster")]

    def congested(self) -> bool:
        return sum(len(shard.queue) for shard in self.shards) > 512

    def failing(self) -> bool:
        return any(shard.failing for shard in self.shards)

    async def close(self) -> None:
        for shard in self.shards:
            await shard.close()

    @staticmethod
    def _restorable(call: Call, op: dict[str, Any], with_request: bool) -> bytes:
        """Add what puts the record back if Redis has lost it."""
        if not call.head:
            op["tool"], op["retain"] = call.tool.name, _READ_RETENTION_MS
            return b""
        op["head"] = call.head
        return call.request() if with_request else b""


async def begin_epoch(store: Store, fleet: str, lease: float, clock: Callable[[], float] = time.time) -> None:
    """For a fleet with no executor yet, so that its first writes are neither unknown nor held back."""
    ledger = Ledger(store, fleet, lease, clock, lambda _: None)
    try:
        await asyncio.gather(*(ledger.ask(shard, "tick", nothing_runs=True) for shard in ledger.shards))
    finally:
        await ledger.close()
