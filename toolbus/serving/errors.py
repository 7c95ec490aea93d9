"""Why an executor cannot start or go on, in one line."""

import sysconfig
import traceback
from collections.abc import Callable

from toolbus_schemas.bus import BusError
from toolbus_schemas.keys import KeysError
from toolbus_schemas.settings import SettingsError
from toolbus_schemas.text import visible

_LIBRARIES = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class ExecutorFailed(Exception):
    """An executor could not start or go on, for a reason other than its settings or Kafka."""


# Their messages name the cause and the remedy, and hold no secret.
EXPLAINED = (SettingsError, KeysError, BusError, ExecutorFailed)


def summary(error: BaseException, redact: Callable[[str], str] = str) -> str:
    """The error, and the innermost line of the user's own code that led to it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not str(frame.f_globals.get("__name__")).startswith(("toolbus.", "toolbus_executor"))
    ]
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    said = " ".join(redact(f"{type(error).__name__}: {error}").split())
    if not own or isinstance(error, SyntaxError):  # which names its own place
        return visible(said, 600)
    return f"{visible(said, 600)} ({own[-1][0]}, line {own[-1][1]})"
