"""The `toolbus` command. A command's module is imported only when that command runs."""

import sys
from importlib import import_module

import typer

# Each is toolbus/cli/<name>.py, which has a typer `app`.
COMMANDS = {
    "demo": "Send an agent's calls through real Kafka and Redis, and show what happened.",
    "dev": "Start Kafka and Redis on loopback, with keys and topics.",
    "run": "Run an executor.",
    "call": "Call a tool from the shell.",
    "tools": "List the fleet's tools, or check a toolbox.",
    "sessions": "Issue a session from the shell, or see what one says.",
    "approvals": "List, show, approve and deny requests.",
    "unknown": "List and settle writes whose outcome is unknown.",
    "switches": "Disable tools, services or writes; revoke sessions and users.",
    "audit": "Forward, verify and search the audit log.",
    "dead": "Inspect records that could not be decoded or authenticated.",
    "mcp": "Serve a session's tools over MCP.",
    "keys": "Make and rotate keys.",
    "topics": "Make the topics, or print them with their ACLs.",
    "doctor": "Check Kafka, Redis, keys, clocks and a round trip.",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        _index()(prog_name="toolbus")
        return

    from toolbus.cli.failures import reported

    app: typer.Typer = import_module(f"{__name__}.{name}").app
    app.pretty_exceptions_enable = False  # they can show local variables, and so keys
    with reported():
        app(sys.argv[2:], prog_name=f"toolbus {name}")


def _index() -> typer.Typer:
    """An app that knows the commands by name only: enough for help, and for "no such command"."""
    app = typer.Typer(
        help="An event-driven tool executor for LLM agents.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
    )
    for name, summary in COMMANDS.items():
        app.command(name, short_help=summary)(lambda: None)
    return app
