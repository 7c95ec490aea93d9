"""toolbus mcp"""

import json
import logging
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from toolbus.cli.failures import BAD_USAGE, FAILED, fail
from toolbus.cli.output import Json

if TYPE_CHECKING:
    from toolbus.mcp.accepting import Change

app = typer.Typer(add_completion=False, rich_markup_mode=None)

Target = Annotated[str, typer.Argument(metavar="MODULE:TOOLBOX", help="Such as shop.tools:tools.")]


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    http: Annotated[bool, typer.Option("--http", help="Serve streamable HTTP, not stdio.")] = False,
    port: Annotated[int | None, typer.Option(help="For HTTP, in place of TOOLBUS_MCP_PORT.")] = None,
) -> None:
    """Serve a session's tools over MCP.

    The session is in TOOLBUS_SESSION, or in the file that TOOLBUS_MCP_SESSION_FILE names. Over HTTP, clients
    send TOOLBUS_MCP_TOKEN as their bearer token; with no session set, each sends a session of its own.
    """
    if context.invoked_subcommand:
        return
    if port is not None and not http:
        fail("--port goes with --http.", BAD_USAGE)

    import uvloop

    from toolbus_executor.mounts.server import require_sdk

    require_sdk()
    from toolbus.mcp.settings import McpSettings
    from toolbus.mcp.transports import serve_http, serve_stdio
    from toolbus_schemas.logs import configure_logging

    settings = McpSettings.load(mcp_port=port)
    configure_logging("WARNING", "text")
    logging.getLogger("toolbus").setLevel("INFO")
    uvloop.run((serve_http if http else serve_stdio)(settings))


@app.command()
def check(target: Target, as_json: Json = False) -> None:
    """Show how mounted tools differ from their lock file. Exits with 1 if any does."""
    changes = _changes(target)
    if as_json:
        print(
            json.dumps(
                [
                    {"server": c.mount.name, "tool": c.tool, "diff": c.diff, "problem": c.problem}
                    for c in changes
                ]
            )
        )
    else:
        _show(changes)
    sys.exit(FAILED if changes else 0)


@app.command()
def accept(
    target: Target,
    tool: Annotated[list[str] | None, typer.Option(help="Only this tool, by its upstream name.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Show mounted tools that are new or changed, and pin them in their lock file."""
    from toolbus.mcp.accepting import pin

    changes = _changes(target, tool)
    _show(changes)
    acceptable = [change for change in changes if not change.problem]
    if acceptable:
        if not yes:
            typer.confirm("Models will read these descriptions. Accept?", abort=True)
        pin(acceptable)
        locks = ", ".join(sorted({str(change.mount.lock) for change in acceptable}))
        print(
            f"Pinned {len(acceptable)} in {locks}. Deploy that with the toolbox, and restart the executors."
        )
    sys.exit(FAILED if len(acceptable) < len(changes) else 0)


def _changes(target: str, only: list[str] | None = None) -> list[Change]:
    import asyncio

    from toolbus.mcp.accepting import changes_of
    from toolbus.serving import load_toolbox
    from toolbus_executor.mounts import UpstreamError
    from toolbus_schemas.text import visible

    try:
        return asyncio.run(changes_of(load_toolbox(target), only))
    except UpstreamError as error:
        fail(visible(str(error), 500))


def _show(changes: list[Change]) -> None:
    from toolbus_schemas.text import visible

    for change in changes:
        print(change.diff)
        if change.problem:
            print(f"{change.tool} cannot be accepted. {visible(change.problem, 2000)}")
    if not changes:
        print("Every mounted tool is as it was accepted.")
