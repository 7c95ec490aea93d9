"""Asking the fleet one thing, for the commands that need a client."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from toolbus.cli.failures import fail
from toolbus.cli.output import note, show_one
from toolbus_schemas.text import visible

if TYPE_CHECKING:
    from toolbus.client import Client
    from toolbus.results import Result
    from toolbus.sessions import Session


_QUIET_SECONDS = 5


def ask[T](session: Session, question: Callable[[Client], Awaitable[T]], slow: bool = False) -> T:
    """Unless it is known to be `slow`, a long silence gets a note."""
    import asyncio

    from toolbus.client import Client

    async def run() -> T:
        async with Client(session.service) as client:
            answer = asyncio.ensure_future(question(client))
            await asyncio.wait([answer], timeout=_QUIET_SECONDS)
            if client._transport.hinted and not answer.done():
                note("No answer will come for a session that is rejected. Ctrl-C ends the wait.")
            elif not (answer.done() or slow):
                note("No answer yet. `toolbus doctor` shows whether an executor is running.")
            return await answer

    return asyncio.run(run())


def conclude(result: Result, as_json: bool, done: str) -> None:
    """End an approver's or operator's action."""
    if as_json:
        show_one({"code": result.code, "message": result.message, "value": result.value}, True)
    if not result.ok:
        fail(visible(f"{result.code}: {result.message}", 0))
    if not as_json:
        print(done)
