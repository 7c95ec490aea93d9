"""Getting a new envelope for a session whose own nears its end."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context

from toolbus.sessions import Session

Refresh = Callable[[], Awaitable[Session] | Session]

_RENEW_SECONDS = 60


def is_due(session: Session, now: float) -> bool:
    claims = session._claims
    return claims.exp - now <= min(_RENEW_SECONDS, (claims.exp - claims.iat) / 2)


async def renewed(old: Session, refresh: Refresh) -> Session:
    given = refresh() if inspect.iscoroutinefunction(refresh) else await _in_thread(refresh)
    new: Session = await given if inspect.isawaitable(given) else given
    if (new._tag, new.user, new.service) != (old._tag, old.user, old.service):
        raise ValueError("refresh must renew the same session: pass session_id= when you issue it.")
    return new


async def _in_thread(refresh: Refresh) -> Awaitable[Session] | Session:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, copy_context().run, refresh)
    except RuntimeError:  # the interpreter is exiting and has ended its thread pools, but calls are owed
        return refresh()
    return await running
