"""Keeps the processes that tools start apart from their executor."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

_STOPPING = (signal.SIGTERM, signal.SIGINT)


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
    try:
        yield
    finally:
        # No exit hook will end a pool's workers, and they hold the executor's sockets.
        for child in multiprocessing.active_children():
            child.kill()
