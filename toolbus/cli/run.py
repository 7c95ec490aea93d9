"""toolbus run"""

from typing import Annotated

import typer

from toolbus.cli.failures import leave

app = typer.Typer(add_completion=False)


@app.command()
def run(
    target: Annotated[str, typer.Argument(metavar="MODULE:TOOLBOX", help="Such as shop.tools:tools.")],
) -> None:
    """Run an executor, with the TOOLBUS_* settings. SIGTERM lets running calls end first."""
    import uvloop

    from toolbus.serving import load_toolbox, serve
    from toolbus_schemas.settings import ExecutorSettings

    settings = ExecutorSettings.load()
    uvloop.new_event_loop().run_until_complete(serve(load_toolbox(target), settings))
    leave()
