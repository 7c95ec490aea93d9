"""How a command ends when it cannot do its job: one line on standard error, and an exit code."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

FAILED, BAD_USAGE = 1, 2


def fail(message: object, code: int = FAILED) -> NoReturn:
    print(f"toolbus: {message}", file=sys.stderr)
    sys.exit(code)


def leave(code: int = 0) -> NoReturn:
    """A normal exit would wait for ever for a handler's thread that the drain gave up on."""
    sys.stdout.flush()
    os._exit(code)


@contextmanager
def reported() -> Iterator[None]:
    """Errors whose message already names the cause and the remedy need no traceback."""
    try:
        yield
    except Exception as error:
        from toolbus.local.process import LocalError
        from toolbus.results import Refused
        from toolbus_schemas.bus import BusError
        from toolbus_schemas.keys import KeysError
        from toolbus_schemas.settings import SettingsError
        from toolbus_schemas.text import visible

        if isinstance(error, SettingsError | KeysError):
            fail(error, BAD_USAGE)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            fail(f"Cannot write {error.filename or 'the output'}: {error.strerror}.")
        if isinstance(error, Refused):
            fail(visible(str(error), 0))
        if isinstance(error, BusError | LocalError):
            fail(error)

        from toolbus.serving import ExecutorFailed

        if isinstance(error, ExecutorFailed):
            fail(error)
        raise
