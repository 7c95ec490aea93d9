"""Keeps the processes that tools start apart from their executor.

Each of them imports this, so it is not among the heavy modules of `serving`.
"""

import multiprocessing.util
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

from toolbus_schemas.redaction import Redactor

_STOPPING = (signal.SIGTERM, signal.SIGINT)
# Of an exception group's traceback. It would hide a secret that spans lines.
_MARGIN = re.compile(r"^ +\| ", re.MULTILINE)


class _Guard:
    """Every child gets a copy: by fork, or in its parent's pickled configuration."""

    def __init__(self) -> None:
        self.redactors: Sequence[Redactor] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.redactors,)

    def begin(self) -> None:
        """In the child, before its own code."""
        write = sys.stderr.write

        def write_redacted(text: str) -> int:
            text = self._redacted(text)
            bare = _MARGIN.sub("", text)
            redacted = self._redacted(bare) if bare != text else bare
            return write(text if redacted == bare else redacted)

        sys.stderr.write = write_redacted  # type: ignore[method-assign]
        # Ctrl-C reaches the whole group, and means a drain. Programs would inherit SIG_IGN.
        signal.signal(signal.SIGINT, lambda *_: None)
        threading.Thread(target=_end_with_parent, daemon=True).start()

    def _redacted(self, text: str) -> str:
        for redactor in self.redactors:
            text = redactor.text(text)
        return text


_GUARD = _Guard()


def redact_children(*redactors: Redactor) -> None:
    _GUARD.redactors = redactors


@contextmanager
def own_children() -> Iterator[None]:
    """Once for each process."""
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOPPING)

    def leave_the_loop() -> None:
        # Or the executor would take a signal for its child as its own, and drain.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(
        before=partial(signal.pthread_sigmask, signal.SIG_BLOCK, _STOPPING),
        after_in_parent=unblock,
        after_in_child=leave_the_loop,
    )
    multiprocessing.util.register_after_fork(_GUARD, _Guard.begin)
    # The one thing that multiprocessing hands to every child, under `spawn` too.
    multiprocessing.current_process()._config["toolbus"] = _GUARD  # type: ignore[attr-defined]
    try:
        yield
    finally:
        # No exit hook will end a pool's workers, and they hold the executor's sockets.
        for child in multiprocessing.active_children():
            with suppress(ProcessLookupError):
                os.kill(cast(int, child.pid), signal.SIGKILL)  # joblib's have no `kill`


def _arrive(redactors: Sequence[Redactor]) -> _Guard:
    redact_children(*redactors)
    _GUARD.begin()
    return _GUARD


def _end_with_parent() -> None:
    """An executor that is killed cannot end its children, and could not listen on its port again."""
    while (parent := multiprocessing.parent_process()) is None:  # the child is still being unpickled
        time.sleep(0.01)
    if parent.sentinel is None:  # as under joblib
        while os.getppid() == parent.pid:
            time.sleep(1)
    else:
        parent.join()
    os._exit(1)
