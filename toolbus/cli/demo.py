"""toolbus demo"""

import typer

from toolbus.cli.dev import say

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def demo() -> None:
    """Send an agent's calls through real Kafka and Redis to an executor, and show what happened to each."""
    from toolbus.demo import run_demo

    run_demo(say)
