"""Getting a new envelope for a session whose own nears its end."""

import inspect
from collections.abc import Awaitable, Callable

from toolbus.sessions import Session

from .threads import in_thread

Refresh = Callable[[], Awaitable[Session] | Session]

_RENEW_SECONDS = 60


def is_due(session: Session, now: float) -> bool:
    claims = session._claims
    return claims.exp - now <= min(_RENEW_SECONDS, (claims.exp - claims.iat) / 2)


async def renewed(old: Session, refresh: Refresh) -> Session:
    given = refresh() if inspect.iscoroutinefunction(refresh) else await in_thread(refresh)
    new = await given if inspect.isawaitable(given) else given
    if not isinstance(new, Session):
        raise TypeError("refresh must return a Session. Session.loads() reads one from its text.")
    if (new._tag, new.user, new.service) != (old._tag, old.user, old.service):
        raise ValueError("refresh must renew the same session: pass session_id= when you issue it.")
    return new
