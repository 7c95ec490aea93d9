"""What an operator may do: for their own tenant, or, as tenant "*", for the whole fleet."""

import asyncio
import re
from typing import TYPE_CHECKING, Any, Literal

import orjson
from pydantic import BaseModel, Field
from pydantic_core import from_json

from toolbus_schemas.catalog import Builtin
from toolbus_schemas.envelope import ALL_TENANTS

from ..calls import Call, Caller, short_hash, spread_of
from ..ledger import Batcher, Ledger, Seen
from ..outcomes import Denied, outcome_for
from .approvers import ListArgs
from .registry import Note, RecordId, builtin, page

if TYPE_CHECKING:
    from ..pipeline import Pipeline

_REVOKED_CURSOR = re.compile(r"([0-9]{1,2}) ([0-9]{1,19})")  # a shard, and a place in it


class SettleArgs(BaseModel):
    id: RecordId
    effect: Literal["applied", "none"]
    reason: Note = ""


class SwitchArgs(BaseModel):
    kind: Literal["tool", "service", "writes", "session", "user"]
    name: str = Field("", max_length=256)
    tenant: str = Field("", max_length=256)  # of a session or user
    off: bool
    reason: Note = ""


def _reach(ledger: Ledger, operator: Caller) -> tuple[list[Batcher], str]:
    """The shards that the operator may see, and the index of unknown outcomes in them."""
    if operator.tenant == ALL_TENANTS:
        return ledger.shards, "unknown"
    return [ledger.shard(operator.spread)], f"unknown:{short_hash(operator.tenant)}"


@builtin(Builtin.UNKNOWNS, ListArgs, "operator")
async def list_unknown(pipeline: Pipeline, call: Call, args: ListArgs) -> dict[str, Any]:
    shards, index = _reach(pipeline.ledger, call.caller)
    first, _, after = args.cursor.partition(" ")
    for number in range(int(first) if first.isdecimal() else 0, len(shards)):
        records, after = await page(pipeline.ledger, shards[number], index, "unknown", f"({after}")
        if records or after:
            cursor = f"{number} {after}" if after else f"{number + 1} "
            return {"items": [_describe(seen) for seen in records], "cursor": cursor}
    return {"items": [], "cursor": ""}


def _describe(seen: Seen) -> dict[str, Any]:
    request = seen.request or {}
    shown = ("call_id", "sent_at", "tenant", "user", "service", "session", "run", "tool", "idempotency_key")
    return {
        "id": seen.id,
        **{name: request[name] for name in shown},
        "arguments": from_json(request["arguments"]),
        "cause": seen.head.get("cause", "forgotten"),
    }


@builtin(Builtin.SETTLE, SettleArgs, "operator", changes=True)
async def settle(pipeline: Pipeline, call: Call, args: SettleArgs) -> dict[str, Any]:
    ledger = pipeline.ledger
    shards, index = _reach(ledger, call.caller)
    # A call id is the start of a record's id.
    pages = await asyncio.gather(
        *(page(ledger, s, index, "unknown", f"[{args.id}", f"[{args.id}~") for s in shards)
    )
    found = [(shard, seen) for shard, (records, _) in zip(shards, pages, strict=True) for seen in records]
    found = found or await _resumed(ledger, shards, index, args.id)
    if not found:
        raise Denied("nothing_to_settle")
    if len(found) > 1:
        raise Denied("ambiguous_id")
    shard, unknown = found[0]
    request = unknown.request or {}
    call.subject = request["call_id"]

    outcome = outcome_for(f"settled_{args.effect}")
    outcome.effect = args.effect
    seen = await ledger.settle(shard, unknown.id, call, outcome, arguments=request["arguments"])
    if seen.state == "unknown":
        raise Denied("handler_running")
    if seen.head.get("settled_by") != call.id:
        raise Denied("already_settled", f"Its effect is {seen.head['effect']}.")
    pipeline.recall.audit_ending(request, seen)
    return {"id": seen.id, "effect": args.effect}


async def _resumed(
    ledger: Ledger, shards: list[Batcher], index: str, call_id: str
) -> list[tuple[Batcher, Seen]]:
    """An approved write is recorded under its resume's id, and known by that of the call that asked."""
    found = []
    for shard in shards:
        after = ""
        while True:
            records, after = await page(ledger, shard, index, "unknown", f"({after}")
            found += [(shard, seen) for seen in records if call_id in _askers(seen)]
            if not after:
                break
    return found


def _askers(seen: Seen) -> tuple[str, str]:
    """The call that was resumed, and the one whose request it had joined."""
    return (seen.request or {}).get("call_id", ""), seen.head.get("approval", "").partition(".")[0]


@builtin(Builtin.SWITCH, SwitchArgs, "operator", changes=True)
async def switch(pipeline: Pipeline, call: Call, args: SwitchArgs) -> dict[str, Any]:
    ledger, operator = pipeline.ledger, call.caller
    if bool(args.name) == (args.kind == "writes"):
        raise Denied("invalid_args", f"A {args.kind} switch {'takes no' if args.name else 'needs a'} name.")
    if revokes := args.kind in ("session", "user"):
        tenant = args.tenant or operator.tenant
        if tenant == ALL_TENANTS and not args.tenant:
            raise Denied("invalid_args", f"Say which tenant the {args.kind} belongs to.")
        shards, name = [ledger.shard(spread_of(tenant))], short_hash(tenant, args.name)
    else:
        if args.tenant:
            raise Denied("invalid_args", f"A {args.kind} switch holds for all tenants.")
        # A copy in every shard lets each claim check it atomically.
        tenant, shards, name = ALL_TENANTS, ledger.shards, args.name
    if operator.tenant not in (tenant, ALL_TENANTS):
        raise Denied("wrong_operator")
    unheard_of = args.kind == "tool" and args.off and args.name not in pipeline.toolbox.tools
    if unheard_of and not any(args.name in names for names in await ledger.roster()):
        raise Denied("no_such_tool")

    entry = {
        "kind": args.kind,
        "name": args.name,
        "tenant": tenant,
        "reason": args.reason,
        "by": operator.user,
    }
    body = orjson.dumps(entry | {"at": int(pipeline.clock())}) if args.off else b""
    fields: dict[str, Any] = {"name": f"{args.kind}:{name}", "revokes": revokes}
    await asyncio.gather(*(ledger.ask(shard, "switch", body, **fields) for shard in shards))
    return entry | {"off": args.off}


@builtin(Builtin.SWITCHES, ListArgs, "operator")
async def list_switches(pipeline: Pipeline, call: Call, args: ListArgs) -> dict[str, Any]:
    """The fleet's switches, and then each shard's revocations. An entry may come twice."""
    ledger, own = pipeline.ledger, call.caller.tenant
    shards, _ = _reach(ledger, call.caller)
    if not (at := _REVOKED_CURSOR.fullmatch(args.cursor)):
        copies = await asyncio.gather(*(ledger.ask(shard, "switches") for shard in shards))
        return {"items": [*map(orjson.loads, set().union(*copies))], "cursor": "0 0"}
    place = at[2]
    for number in range(int(at[1]), len(shards)):
        after, found = await ledger.ask(shards[number], "revoked", cursor=place)
        place = after.decode()
        if found or place != "0":
            items = [
                entry for entry in map(orjson.loads, found[1::2]) if own in (ALL_TENANTS, entry["tenant"])
            ]
            return {"items": items, "cursor": f"{number + (place == '0')} {place}"}
    return {"items": [], "cursor": ""}
