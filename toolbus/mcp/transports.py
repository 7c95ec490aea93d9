"""Serving over stdio and streamable HTTP."""

import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from toolbus.client import Client
from toolbus.sessions import Session
from toolbus_schemas.events import MAX_ARGUMENT_BYTES
from toolbus_schemas.settings import ClientSettings, SettingsError

from .credentials import BearerSessions, Denied, OwnSession
from .server import mcp_server
from .settings import McpSettings

log = logging.getLogger("toolbus")

Admit = Callable[[str], Awaitable[Session]]

_SESSION = "toolbus.session"
# With room for escapes, so that arguments over their limit get the fleet's own refusal.
_MAX_BODY_BYTES = 4 * MAX_ARGUMENT_BYTES
_DRAIN_SECONDS = 30


async def serve_stdio(settings: McpSettings) -> None:
    """Until standard input ends."""
    own = _own_session(settings)
    if own is None:
        raise SettingsError("There is no session to serve: set TOOLBUS_SESSION or TOOLBUS_MCP_SESSION_FILE.")
    async with _client(settings, own) as client, stdio_server() as (read, write):
        server = mcp_server(client, lambda _: own.current())
        _collect_less()
        await server.run(read, write, server.create_initialization_options())


async def serve_http(settings: McpSettings) -> None:
    """Until SIGTERM or SIGINT."""
    own = _own_session(settings)
    if own and not settings.mcp_token:
        raise SettingsError(
            "HTTP needs a credential: set TOOLBUS_MCP_TOKEN, or unset the session so that requests bring one."
        )
    with listen(settings) as listener:
        async with _client(settings, own) as client:
            server = mcp_server(client, _admitted)
            app = _Guard(http_app(server), settings, (own or BearerSessions(client)).admit)
            _collect_less()
            log.info("Ready: serving MCP at http://%s:%d/mcp", settings.url_host, listener.getsockname()[1])
            await run_app(app, listener)


def http_app(server: Server[Any]) -> ASGIApp:
    """Stateless, so that any replica can take any request. It checks nothing: `_Guard` does."""
    return server.streamable_http_app(
        json_response=True,
        stateless_http=True,
        max_request_body_size=_MAX_BODY_BYTES,
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )


def listen(settings: McpSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.mcp_host else socket.AF_INET
    try:
        return socket.create_server((settings.mcp_host, settings.mcp_port), family=family)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen at TOOLBUS_MCP_HOST and TOOLBUS_MCP_PORT: {error.strerror}."
        ) from None


async def run_app(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_DRAIN_SECONDS
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        # Once it has drained, uvicorn raises the signal again, which would otherwise kill the process.
        signal.signal(number, server.handle_exit)
    await server.serve([listener])


class _Guard:
    """Checks Host and Origin, and then the credential, before any of the body is read."""

    def __init__(self, app: ASGIApp, settings: McpSettings, admit: Admit) -> None:
        self._app, self._admit = app, admit
        self._places = TransportSecurityMiddleware(
            TransportSecuritySettings(
                allowed_hosts=settings.hosts, allowed_origins=settings.mcp_allowed_origins
            )
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    async def _refusal(self, request: Request) -> Response | None:
        if misplaced := await self._places.validate_request(request):
            return misplaced
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        try:
            if scheme.lower() != "bearer":
                raise Denied(401, "Send a credential, as Authorization: Bearer.")
            request.scope[_SESSION] = await self._admit(bearer.strip())
        except Denied as denied:
            # In this form, an MCP client shows the message.
            body = {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": str(denied)}}
            headers = {"WWW-Authenticate": "Bearer"} if denied.status == 401 else {"Retry-After": "1"}
            return JSONResponse(body, denied.status, headers)
        return None


def _collect_less() -> None:
    """The SDK's many types live for good, and each full collection would walk them."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


def _admitted(context: Any) -> Session:
    session: Session = context.request.scope[_SESSION]
    return session


def _own_session(settings: McpSettings) -> OwnSession | None:
    return OwnSession(settings) if settings.session or settings.mcp_session_file else None


def _client(settings: McpSettings, own: OwnSession | None) -> Client:
    given = {name: getattr(settings, name) for name in ClientSettings.model_fields}
    if own:
        given["service"] = own.current().service
    return Client(**given)
