"""The fork server of an executor imports this, before it starts the first process for a tool."""

import sys
import traceback

from .forks import adopt_children


def _report(error: Exception) -> None:
    """Without its message: this process was not told which secrets to redact."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"A tool's process failed with {type(error).__name__}:\n{frames}", end="", file=sys.stderr)


adopt_children(_report)
