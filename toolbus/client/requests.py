"""Putting a call together, and making built-in calls."""

from collections.abc import Mapping
from typing import Any

from toolbus.results import Refused, Result
from toolbus.sessions import Session
from toolbus_schemas.catalog import Builtin
from toolbus_schemas.events import Placement, encode_body
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS, new_call_id

from .encoding import encode_arguments
from .transport import Flight, Transport

BUILTIN_SECONDS = 30


def new_flight(
    transport: Transport,
    session: Session,
    run_id: str,
    tool: str,
    arguments: bytes,
    seconds: float,
    reads: bool,
    placement: Placement = (False, False, False, "0", ""),
) -> Flight:
    transport.require_own_loop()
    if not 0 < seconds <= MAX_DEADLINE_SECONDS:
        raise ValueError(f"timeout must be above 0 and at most {MAX_DEADLINE_SECONDS} seconds.")
    now = int(transport.clock() * 1000)
    deadline = now + int(seconds * 1000)
    return Flight(
        new_call_id(now, deadline, session._tag),
        deadline,
        run_id,
        tool,
        encode_body(placement, arguments),
        reads,
        transport.loop.create_future(),
    )


async def ask(
    transport: Transport,
    session: Session,
    name: Builtin,
    arguments: Mapping[str, Any],
    *,
    run_id: str = "-",
    seconds: float = BUILTIN_SECONDS,
    reads: bool = True,
) -> Result:
    flight = new_flight(transport, session, run_id, name.value, encode_arguments(arguments), seconds, reads)
    transport.send(flight, session)
    return Result(flight.call_id, await flight.outcome)


def value_of(result: Result) -> Any:
    if not result.ok:
        raise Refused(result)
    return result.value


async def list_all(transport: Transport, session: Session, name: Builtin) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    cursor = ""
    while True:
        page = value_of(await ask(transport, session, name, {"cursor": cursor}))
        items += page["items"]
        if not (cursor := page["cursor"]):
            return items
