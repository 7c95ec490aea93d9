"""What an approver may do."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from toolbus_schemas.approvals import ApprovalRequest
from toolbus_schemas.catalog import Builtin

from ..approvals import approval_request, has_roles, is_own, is_request_of
from ..calls import Call, short_hash
from ..ledger import Seen
from ..outcomes import Denied
from .registry import Cursor, Note, RecordId, builtin, page

if TYPE_CHECKING:
    from ..pipeline import Pipeline


class ListArgs(BaseModel):
    cursor: Cursor = ""


class ShowArgs(BaseModel):
    id: RecordId


class DecideArgs(ShowArgs):
    approve: bool
    reason: Note = ""


@builtin(Builtin.APPROVALS, ListArgs, "approver")
async def list_requests(pipeline: Pipeline, call: Call, args: ListArgs) -> dict[str, Any]:
    ledger, approver = pipeline.ledger, call.caller
    index = f"pending:{short_hash(approver.tenant)}"
    records, cursor = await page(ledger, ledger.shard(approver.spread), index, "pending", f"({args.cursor}")
    mine = [seen for seen in records if has_roles(approver, seen) and not is_own(approver, seen)]
    return {"items": [approval_request(seen) for seen in mine], "cursor": cursor}


@builtin(Builtin.APPROVAL, ShowArgs, "approver")
async def show(pipeline: Pipeline, call: Call, args: ShowArgs) -> ApprovalRequest:
    return approval_request(await _request(pipeline, call, args.id))


@builtin(Builtin.DECIDE, DecideArgs, "approver", changes=True)
async def decide(pipeline: Pipeline, call: Call, args: DecideArgs) -> dict[str, Any]:
    ledger, approver = pipeline.ledger, call.caller
    if is_own(approver, await _request(pipeline, call, args.id)):
        raise Denied("own_request")
    note = pipeline.judge.text(args.reason, 300)
    fields: dict[str, Any] = {
        "id": args.id,
        "call": call.id,
        "approver": approver.user,
        "approve": args.approve,
        "note": note,
    }
    seen = Seen.read(await ledger.ask(ledger.shard(approver.spread), "decide", b"", **fields))
    pipeline.waits.wake(seen.id)
    if not is_request_of(seen, approver.tenant):
        raise Denied("no_request", "Redis has lost it.")
    request = approval_request(seen)
    if seen.head.get("decided_by") != call.id:
        by = f" by {request.approver}" if request.state in ("approved", "denied") else ""
        raise Denied("already_decided", f"It is already {request.state}{by}.")
    return {"id": request.id, "state": request.state}


async def _request(pipeline: Pipeline, call: Call, record_id: str) -> Seen:
    seen = await pipeline.ledger.look(call, record_id, follow=False)
    if not is_request_of(seen, call.caller.tenant):
        raise Denied(
            "no_request", "" if "." in record_id else "That is a call's id: give the whole id, as listed."
        )
    call.subject = (seen.request or {})["call_id"]
    if not has_roles(call.caller, seen):
        raise Denied("approver_lacks_role")
    return seen
