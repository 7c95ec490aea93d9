"""What the adapters share: a session's way to the fleet, and what a pause does to a call."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256

from toolbus.client import Client
from toolbus.client.encoding import Arguments, encode_arguments
from toolbus.client.renewal import Refresh
from toolbus.client.run import Run
from toolbus.providers.memo import per_tool
from toolbus.providers.names import check_distinct, portable_name
from toolbus.results import Refused, Result
from toolbus.sessions import Session
from toolbus_schemas.catalog import ToolInfo
from toolbus_schemas.codes import Code

NOTE_VERSION = 1  # of what an adapter keeps in a framework's state


class Link:
    """Holds the session, so that nothing which a framework stores has to."""

    def __init__(self, client: Client, session: Session, refresh: Refresh | None) -> None:
        self._client, self._refresh = client, refresh
        self._latest = client.run(session, refresh=refresh)

    def run(self, run_id: str | None = None) -> Run:
        """The run with this id, or any run. It starts from the newest envelope."""
        if run_id not in (None, self._latest.id):
            self._latest = self._client.run(self._latest.session, id=run_id, refresh=self._refresh)
        return self._latest


class PerTool[T]:
    """A framework's form of each tool."""

    def __init__(self, build: Callable[[ToolInfo], T]) -> None:
        self._named = per_tool(lambda tool: (portable_name(tool.name), build(tool)))

    async def of(self, run: Run) -> dict[str, T]:
        """By the name that the model sees."""
        tools = await run.catalog()
        named = dict(map(self._named, tools))
        if len(named) < len(tools):
            check_distinct(tool.name for tool in tools)
        return named


def new_id() -> str:
    return os.urandom(8).hex()


def is_held(result: Result) -> bool:
    return result.code is Code.APPROVAL_REQUIRED


async def go_on(run: Run, call_id: str, rejected: bool) -> Result:
    """After a pause. The framework's no withdraws the request; its yes only asks what an approver decided."""
    if rejected:
        return await run._withdraw(call_id)
    result = await run.resume(call_id)
    if result.reason == "session_expired":
        raise Refused(result)  # or the pause would be used up, and an approved call never run
    return result


def too_late(withdrawn: Result) -> str | None:
    """What the model must read in place of a rejection, if the call may have run all the same."""
    return None if withdrawn.effect == "none" else f"It was too late to reject this call.\n{withdrawn.text}"


def digest_of(tool: str, arguments: Arguments) -> str:
    """Tells an edited call from one that a store has only written anew, with other spacing or order."""
    raw = encode_arguments(arguments)
    with suppress(ValueError, RecursionError):
        value = json.loads(raw.strip() or b"{}", parse_float=_number)
        raw = json.dumps(value, sort_keys=True).encode()
    return sha256(b"%a %b" % (tool, raw)).hexdigest()


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def distinct_ids(ids: Sequence[str | None], taken: set[str]) -> list[str]:
    """The provider's call ids, with new ones in place of those that are missing or used before."""
    distinct = []
    for given in ids:
        distinct.append(given if given and given not in taken else f"call_{new_id()}")
        taken.add(distinct[-1])
    return distinct


def check_version(version: object) -> None:
    if version != NOTE_VERSION:
        raise ValueError(f"This state is from another version of toolbus: its format is {version!r}.")
