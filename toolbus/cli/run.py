"""toolbus run"""

import signal
from typing import Annotated

import typer

from toolbus.cli.failures import leave, reported

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def run(
    target: Annotated[str, typer.Argument(metavar="MODULE:TOOLBOX", help="Such as shop.tools:tools.")],
    processes: Annotated[
        int, typer.Option(min=1, max=256, help="Executor processes; each can use one core.")
    ] = 1,
) -> None:
    """Run an executor, with the TOOLBUS_* settings. SIGTERM or Ctrl-C lets running calls end first.

    With TOOLBUS_HTTP_PORT, it serves /livez, /readyz and /metrics for all its processes.
    Exits with 0 after a drain, 2 if a setting, a key file, the toolbox or Redis is unfit, and else 1.
    """
    # Until there is something to drain. A container's first process would otherwise ignore it.
    signal.signal(signal.SIGTERM, lambda *_: leave())
    try:
        with reported():
            _run(target, processes)
    except SystemExit as exit:
        if not isinstance(exit.code, int):
            raise  # the toolbox's module has called sys.exit with a message
        leave(exit.code)
    leave()


def _run(target: str, processes: int) -> None:
    from toolbus.serving import load_toolbox, run_loop, serve
    from toolbus_schemas.settings import ExecutorSettings

    settings = ExecutorSettings.load()
    if processes == 1:
        run_loop(serve(load_toolbox(target), settings))
    else:
        from toolbus.serving.processes import supervise

        supervise(target, settings, processes)
