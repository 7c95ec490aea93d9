"""Where an upstream MCP server is, and how to reach it."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from toolbus_schemas.settings import SettingsError

from ..hosts import CONNECTIONS_PER_HOST
from .pins import Pin

if TYPE_CHECKING:
    import httpx2
    from mcp import Client

_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential", re.IGNORECASE)
_SHORTEST_SECRET = 8  # so that AUTH=true does not blot out a word
_MOST_PAGES = 100
_REFUSED = "it refuses the credentials with HTTP 401. Check headers=."
_MOST_EVENT_BYTES = 32 * 2**20  # a small result may come with a large image


def require_sdk() -> None:
    if find_spec("mcp") is None:
        raise SettingsError("MCP needs the `mcp` extra: pip install 'toolbus[mcp]'")


@dataclass(frozen=True)
class Server:
    command: Sequence[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("Give either command= or url=.")
        if isinstance(self.command, str):
            raise ValueError("command is a list, such as ['uvx', 'mcp-server-git'].")
        if self.url and urlsplit(self.url).scheme not in ("http", "https"):
            raise ValueError("url must start with https:// or http://.")
        if self.env if self.url else self.headers:
            raise ValueError("env= goes with command=, and headers= with url=.")

    @property
    def credentials(self) -> list[str]:
        """What the server is given that it must not echo. A header's last word is the token of 'Bearer x'."""
        named = [value for name, value in {**self.env, **self.headers}.items() if _SECRET_NAME.search(name)]
        forms = {form for value in named for form in (value, value.rpartition(" ")[2])}
        return [form for form in forms if len(form) >= _SHORTEST_SECRET]

    @asynccontextmanager
    async def connect(self, **options: Any) -> AsyncIterator[Client]:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        async with AsyncExitStack() as stack:
            target: Any
            if self.url:
                http = httpx2.AsyncClient(
                    headers={name: value.strip() for name, value in self.headers.items()},
                    event_hooks={"response": [_name_refusal]},
                    # A call's own timeout bounds the wait for its answer.
                    timeout=httpx2.Timeout(10, read=None),
                    # More than calls can take, or slow calls would keep a listing waiting.
                    limits=httpx2.Limits(
                        max_connections=CONNECTIONS_PER_HOST + 100, max_keepalive_connections=20
                    ),
                )
                await stack.enter_async_context(http)
                target = streamable_http_client(
                    self.url,
                    http_client=http,
                    keep_open_on_network_error=True,
                    max_sse_event_size=_MOST_EVENT_BYTES,
                )
            else:
                # The SDK passes on only PATH, HOME and the like, so the executor's secrets stay here.
                program, *arguments = map(str, self.command or ())
                target = StdioServerParameters(command=program, args=arguments, env=dict(self.env))
            # A write whose result does not fit its schema has happened all the same.
            client = Client(target, cache=None, validate_tool_results=False, **options)
            yield await stack.enter_async_context(client)


async def definitions(client: Client) -> dict[str, Pin]:
    """Every tool that the server offers now."""
    found: dict[str, Pin] = {}
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            found[tool.name] = Pin(
                description=tool.description or "",
                inputSchema=tool.input_schema,
                outputSchema=tool.output_schema,
            )
        if not (cursor := page.next_cursor):
            return found
    raise ValueError(f"its list of tools has over {_MOST_PAGES} pages")


async def _name_refusal(response: httpx2.Response) -> None:
    """The SDK's error would not give the status. A call's own error is left for `refusals=` to match."""
    import httpx2

    if response.status_code == HTTPStatus.UNAUTHORIZED and b'"tools/call"' not in response.request.content:
        raise httpx2.RequestError(_REFUSED)


def never_sent(error: BaseException) -> bool:
    """A GET only resumes the answer to a call that has been sent."""
    import httpx2

    cause = error.__cause__
    unconnected = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
    return unconnected and cast("httpx2.RequestError", cause).request.method == "POST"


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if str(error.__cause__) == _REFUSED:
        return _REFUSED
    return str(error) or type(error).__name__
