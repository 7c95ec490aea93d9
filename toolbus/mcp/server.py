"""The MCP server: tools/list and tools/call, answered by the fleet."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mcp import MCPError
from mcp.server import Server, ServerRequestContext
from mcp.types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ListToolsResult,
    PaginatedRequestParams,
)

from toolbus.client import Client
from toolbus.client.run import Run
from toolbus.results import Refused, Result
from toolbus.sessions import Session
from toolbus_schemas.catalog import ToolInfo
from toolbus_schemas.codes import Code
from toolbus_schemas.ids import check_id

from .repeats import TICKET, Sameness, as_read, has_null
from .shapes import mcp_result, mcp_tool

KEY_META = "toolbus/idempotencyKey"
_MOST_REQUESTS = 10_000

Request = ServerRequestContext[Any, Any]


def mcp_server(client: Client, session_of: Callable[[Request], Session]) -> Server[Any]:
    """`session_of` gives the session that a request acts as, and raises ValueError if there is none."""
    gateway = _Gateway(client, session_of)
    return Server(
        "toolbus",
        version=version("toolbus"),
        on_list_tools=gateway.list_tools,
        on_call_tool=gateway.call_tool,
        # Without this, the SDK lists every tool for each call, to compare headers that nothing here reads.
        get_tool_input_schema=lambda name: None,
    )


class _Gateway:
    def __init__(self, client: Client, session_of: Callable[[Request], Session]) -> None:
        self._client, self._session_of = client, session_of
        self._asked: dict[tuple[str, str], str] = {}  # the call id of each open approval request

    async def list_tools(self, request: Request, _: PaginatedRequestParams | None) -> ListToolsResult:
        return ListToolsResult(tools=[mcp_tool(tool) for tool in await _catalog(self._run(request))])

    async def call_tool(self, request: Request, params: CallToolRequestParams) -> CallToolResult:
        run, arguments = self._run(request), dict(params.arguments or {})
        ticket = arguments.pop(TICKET, None)
        sameness = Sameness(run.session, params.name, await _as_read(run, params.name, arguments))
        host_key = _host_key(params)
        key = host_key or sameness.key(ticket)

        asked = (sameness.key(None), key)
        result = await self._ending(run, self._asked.pop(asked)) if asked in self._asked else None
        result = result or await run.call(params.name, arguments, idempotency_key=key)
        if result.code == Code.APPROVAL_REQUIRED:
            self._asked[asked] = result.call_id
            if len(self._asked) > _MOST_REQUESTS:
                del self._asked[next(iter(self._asked))]

        repeated = result.replayed and result.effect == "applied" and not host_key
        return mcp_result(result, sameness.notice() if repeated else "")

    def _run(self, request: Request) -> Run:
        """MCP does not say where a user's request begins, so each call is a run of its own."""
        try:
            return self._client.run(self._session_of(request))
        except ValueError as error:
            raise MCPError(INTERNAL_ERROR, str(error)) from None

    async def _ending(self, run: Run, call_id: str) -> Result | None:
        """Calling again would open a new request, and the caller would never hear of a denial."""
        result = await run._state(call_id)
        return result if result.code in (Code.APPROVAL_DENIED, Code.APPROVAL_EXPIRED) else None


async def _catalog(run: Run) -> list[ToolInfo]:
    try:
        return await run.catalog()
    except Refused as refused:
        raise MCPError(INTERNAL_ERROR, str(refused)) from None


async def _as_read(run: Run, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A resend must get the same key, so a call with a null is not sent while its schema cannot be had."""
    if not has_null(arguments):
        return arguments
    if name not in run._catalogs.known:
        await _catalog(run)
    tool = run._catalogs.known.get(name)
    return as_read(tool, arguments) if tool and tool.effect != "read" else arguments


def _host_key(params: CallToolRequestParams) -> str | None:
    given: Any = (params.meta or {}).get(KEY_META)
    try:
        return None if given is None else check_id(KEY_META, given)
    except ValueError as error:
        raise MCPError(INVALID_PARAMS, str(error)) from None
