"""toolbus dev"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from toolbus.cli.failures import leave

app = typer.Typer(add_completion=False, rich_markup_mode=None)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@app.command()
def dev(
    target: Annotated[
        str | None, typer.Argument(metavar="[MODULE:TOOLBOX]", help="Also run an executor for this toolbox.")
    ] = None,
) -> None:
    """Start real Kafka and Redis on loopback, make keys and topics, and run until stopped.

    Each start writes their settings to .toolbus/env anew, and toolbus reads that by itself in this folder.
    Their data stays in .toolbus; delete it to start afresh.
    """
    from toolbus.local.dev import dev_stack, executor_settings
    from toolbus.serving import load_toolbox, run_loop, serve

    toolbox = load_toolbox(target) if target else None
    tools = toolbox.tools.values() if toolbox else ()
    roles = {
        role for tool in tools for role in (*tool.roles, *(tool.approval.roles if tool.approval else ()))
    }
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        fleet = os.environ.get("TOOLBUS_FLEET") or "toolbus"
        with dev_stack(Path(".toolbus"), say, fleet=fleet, roles=roles) as settings:
            for name in ("TOOLBUS_ENV_FILE", *settings):
                if os.environ.get(name) not in (None, "", settings.get(name)):
                    say(f"{name} is set in this shell. Where it is, it overrides .toolbus/env.")
            say(f"Kafka is on {settings['TOOLBUS_KAFKA']} and Redis on {settings['TOOLBUS_REDIS']}.")
            ready = "Ready. The settings are in .toolbus/env. Ctrl-C stops everything."
            if toolbox:
                run_loop(serve(toolbox, executor_settings(settings), lambda: say(ready)))
            else:
                say(ready)
                signal.pause()
    except KeyboardInterrupt:
        pass
    leave()
