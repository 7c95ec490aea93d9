"""How a command ends when it cannot do its job: one line on standard error, and an exit code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

FAILED, BAD_USAGE = 1, 2


def fail(message: object, code: int = FAILED) -> NoReturn:
    print(f"toolbus: {message}", file=sys.stderr)
    sys.exit(code)


@contextmanager
def reported() -> Iterator[None]:
    """Errors whose message already names the cause and the remedy need no traceback."""
    try:
        yield
    except Exception as error:
        from toolbus_schemas.bus import BusError
        from toolbus_schemas.keys import KeysError
        from toolbus_schemas.settings import SettingsError

        if isinstance(error, SettingsError | KeysError):
            fail(error, BAD_USAGE)
        if isinstance(error, BusError):
            fail(error)
        raise
