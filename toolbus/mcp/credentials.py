"""Which session a request acts as."""

import hmac
import logging
import time
from pathlib import Path

from toolbus.client import Client
from toolbus.client.requests import new_flight
from toolbus.sessions import Session
from toolbus_schemas.catalog import Builtin
from toolbus_schemas.codes import Code
from toolbus_schemas.settings import SettingsError

from .settings import McpSettings

log = logging.getLogger("toolbus")

_CONFIRM_SECONDS = 5
_MOST_CONFIRMING = 256
_MOST_CONFIRMED_CHARS = 16_000_000


class Denied(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class OwnSession:
    """The session that the settings give."""

    def __init__(self, settings: McpSettings) -> None:
        self._path, self._token = settings.mcp_session_file, settings.mcp_token
        self._text = settings.session.get_secret_value() if settings.session else ""
        if self._path:
            self._text = _read(self._path)
        try:
            self._session = Session.loads(self._text)
        except ValueError as error:
            source = settings.variable("mcp_session_file" if self._path else "session")
            raise SettingsError(f"{source}: {error}") from None

    def current(self) -> Session:
        if self._path and (text := _read(self._path)) != self._text:
            self._text = text
            try:
                self._session = Session.loads(text)
            except ValueError:
                # Whoever renews it may be halfway through writing.
                log.warning("TOOLBUS_MCP_SESSION_FILE holds no whole session, so the last one stays in use.")
        return self._session

    async def admit(self, bearer: str) -> Session:
        if not (
            self._token and hmac.compare_digest(bearer.encode(), self._token.get_secret_value().encode())
        ):
            raise Denied(401, "That is not this server's token.")
        try:
            return self.current()
        except SettingsError as error:
            raise Denied(503, str(error)) from None


class BearerSessions:
    """Each request brings its own session. Only the fleet can tell whether one is genuine."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._confirmed: dict[str, Session] = {}
        self._chars = self._confirming = 0

    async def admit(self, bearer: str) -> Session:
        session = self._confirmed.get(bearer) or self._parse(bearer)
        if time.time() >= session.expires_at:
            raise Denied(401, "The session has expired.")
        if bearer not in self._confirmed:
            await self._confirm(session)
            self._remember(bearer, session)
        return session

    def _parse(self, bearer: str) -> Session:
        try:
            session = Session.loads(bearer)
        except ValueError as error:
            raise Denied(401, str(error)) from None
        if session.service != self._client.service:
            raise Denied(401, "The session is for another service.")
        return session

    async def _confirm(self, session: Session) -> None:
        """Listings are cached by roles, so they would be shown to a session that merely claims those."""
        if self._confirming >= _MOST_CONFIRMING:
            raise Denied(503, "Too many new sessions are being checked.")
        transport = self._client._open_for(session)
        flight = new_flight(transport, session, "-", Builtin.TOOLS.value, b"{}", _CONFIRM_SECONDS, reads=True)
        self._confirming += 1
        try:
            transport.send(flight, session)
            outcome = await flight.outcome
        finally:
            self._confirming -= 1
        if outcome.code != Code.OK:
            refused = outcome.code == Code.UNAUTHENTICATED or flight.hint
            raise Denied(401 if refused else 503, f"The fleet did not accept the session. {outcome.message}")

    def _remember(self, bearer: str, session: Session) -> None:
        self._chars += 0 if bearer in self._confirmed else len(bearer)
        self._confirmed[bearer] = session
        while self._chars > _MOST_CONFIRMED_CHARS:
            oldest = next(iter(self._confirmed))
            self._chars -= len(oldest)
            del self._confirmed[oldest]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise SettingsError("TOOLBUS_MCP_SESSION_FILE is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise SettingsError(f"TOOLBUS_MCP_SESSION_FILE cannot be read: {error.strerror}.") from None
