"""What approvers and operators do. Listings raise `Refused`; actions give a `Result`."""

import builtins
from typing import Any, Literal

from toolbus.results import Result
from toolbus.sessions import Session
from toolbus_schemas.approvals import ApprovalRequest
from toolbus_schemas.catalog import Builtin

from .requests import ask, list_all, value_of
from .transport import Transport

SwitchKind = Literal["tool", "service", "writes", "session", "user"]


class _Desk:
    def __init__(self, transport: Transport, session: Session) -> None:
        self._transport, self._session = transport, session

    async def _act(self, name: Builtin, /, **arguments: Any) -> Result:
        return await ask(self._transport, self._session, name, arguments, reads=False)


class Approvals(_Desk):
    async def list(self) -> builtins.list[ApprovalRequest]:
        """The waiting requests that this approver may decide, oldest first."""
        return [
            ApprovalRequest(**item)
            for item in await list_all(self._transport, self._session, Builtin.APPROVALS)
        ]

    async def get(self, id: str) -> ApprovalRequest:
        return ApprovalRequest(
            **value_of(await ask(self._transport, self._session, Builtin.APPROVAL, {"id": id}))
        )

    async def decide(self, id: str, *, approve: bool, reason: str = "") -> Result:
        """The first decision stands. The model reads the reason for a denial."""
        return await self._act(Builtin.DECIDE, id=id, approve=approve, reason=reason)


class Operator(_Desk):
    async def unknown(self) -> list[dict[str, Any]]:
        """Writes whose outcome is unknown, oldest first."""
        items = await list_all(self._transport, self._session, Builtin.UNKNOWNS)
        return sorted(items, key=lambda item: item["id"])

    async def settle(self, id: str, *, effect: Literal["applied", "none"], reason: str = "") -> Result:
        """Record what the backend shows. `id` is from `unknown`, or is the call's id."""
        return await self._act(Builtin.SETTLE, id=id, effect=effect, reason=reason)

    async def switches(self) -> list[dict[str, Any]]:
        """What is disabled or revoked."""
        items = await list_all(self._transport, self._session, Builtin.SWITCHES)
        distinct = {(item["kind"], item["name"], item["tenant"]): item for item in items}
        return [distinct[key] for key in sorted(distinct)]

    async def disable(
        self, kind: SwitchKind, name: str = "", *, tenant: str = "", reason: str = ""
    ) -> Result:
        """Disable a tool, a service or all writes, or revoke a session or user of `tenant`."""
        return await self._act(Builtin.SWITCH, kind=kind, name=name, tenant=tenant, off=True, reason=reason)

    async def enable(self, kind: SwitchKind, name: str = "", *, tenant: str = "", reason: str = "") -> Result:
        return await self._act(Builtin.SWITCH, kind=kind, name=name, tenant=tenant, off=False, reason=reason)
