"""The ledger: all that the fleet remembers. The decisions are in lua/; this asks for them."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import orjson

from toolbus_schemas.codes import Code
from toolbus_schemas.events import Outcome
from toolbus_schemas.ids import times_of

from ..calls import Call
from .batcher import READ_RETENTION_MS, Batcher, LedgerDown
from .replies import Seen, Verdict, packed
from .store import Store

__all__ = ["Batcher", "Ledger", "LedgerDown", "Seen", "Verdict", "begin_epoch"]

VERSION = 1  # of the keys and of what they hold
# Like the start of a write, these must not be answered by a primary that has been deposed.
_CONFIRMED = {"tick", "ask_after", "look", "decide", "settle", "switch"}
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
        return shard.submit((op, 1, fields), (body,), self._clock() + patience, op in _CONFIRMED)

    def claim(self, call: Call) -> asyncio.Future[Any]:
        caller, tool, refusal = call.caller, call.tool, call.refusal
        named: dict[str, Any] = {}
        strings: tuple[bytes, ...] = ()
        retain = ""
        if refusal:
            named, strings = {"refused": True, "counted": refusal.code in _MISTAKES}, (refusal.encode(),)
            if refusal.untrusted:
                named["taints"] = True
        if tool.cache:
            named["view"] = caller.view()
        if tool.write:
            named |= call.write_fields()
            strings = (strings[0] if refusal else b"", call.request())
        elif not call.keep:
            retain = _read_retention(tool.cache)
        row = (
            "claim",
            len(strings),
            named or False,
            call.id,
            call.owner,
            caller.scope,
            caller.user_hash,
            caller.grant,
            tool.rules,
            call.resumed_in or call.run_id,
            str(call.deadline),
            call.hash or False,
            (not call.resumed_in and call.step) or False,
            retain or False,
        )
        give_up = 0 if refusal and call.refusal_stands else call.deadline / 1000
        return self.shard(caller.spread).submit(row, strings, give_up, tool.write)

    def finish(
        self, call: Call, outcome: Outcome, encoded: bytes, overdue: bool = False, patient: bool = False
    ) -> asyncio.Future[Any]:
        tool, unknown = call.tool, outcome.effect == "unknown"
        named: dict[str, Any] = {}
        if tool.cache and outcome.code not in _PASSING:
            named["firm"] = True
        if tool.authorize:
            # Whoever asks after this call later has to pass the same hook.
            named["args"] = call.canonical.decode()
        if overdue:
            named["overdue"] = True
        if unknown:
            named["reason"] = outcome.reason
        strings: tuple[bytes, ...] = (packed(encoded),)
        if call.head:  # with what puts a write's record back if Redis has lost it
            strings += (call.request() if unknown else b"", call.head)
        row = ("finish", len(strings), named or False, call.record_id, call.owner, tool.name, outcome.effect)
        give_up = math.inf if patient else call.deadline / 1000
        return self.shard(call.caller.spread).submit(row, strings, give_up, unknown and tool.write)

    def renew(self, call: Call) -> asyncio.Future[Any]:
        named = {"id": call.record_id, "owner": call.owner, "tool": call.tool.name}
        strings = (call.request(), call.head) if call.head else ()
        return self.shard(call.caller.spread).submit(
            ("renew", len(strings), named), strings, 0, bool(strings)
        )

    async def look(self, asker: Call, record_id: str, follow: bool = True) -> Seen:
        caller = asker.caller
        fields: dict[str, Any] = {"follow": follow, "scope": caller.scope, "user": caller.user_hash}
        patience = asker.deadline / 1000 - self._clock()
        return Seen.read(
            await self.ask(self.shard(caller.spread), "look", b"", patience, id=record_id, **fields)
        )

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
        return sum(shard.waiting() for shard in self.shards) > 512

    def failing(self) -> bool:
        return any(shard.failing for shard in self.shards)

    async def close(self) -> None:
        for shard in self.shards:
            await shard.close()


@cache
def _read_retention(cache_seconds: float) -> str:
    return str(max(READ_RETENTION_MS, int(cache_seconds * 1000)))


async def begin_epoch(store: Store, fleet: str, lease: float, clock: Callable[[], float] = time.time) -> None:
    """For a fleet with no executor yet, so that its first writes are neither unknown nor held back."""
    ledger = Ledger(store, fleet, lease, clock, lambda _: None)
    try:
        await asyncio.gather(*(ledger.ask(shard, "tick", nothing_runs=True) for shard in ledger.shards))
    finally:
        await ledger.close()
