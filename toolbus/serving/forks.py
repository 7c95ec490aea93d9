"""Keeps the processes that tools start apart from their executor."""

import logging
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import forkserver
from typing import Any

log = logging.getLogger("toolbus")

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
    adopt_children(lambda error: log.error("A tool's process failed.", exc_info=error))
    preloaded = getattr(forkserver._forkserver, "_preload_modules", [])  # a tool may have set its own
    forkserver.set_forkserver_preload(["toolbus.serving.fork_server", *preloaded])
    try:
        yield
    finally:
        # No exit hook will end a pool's workers, and they hold the executor's sockets.
        for child in multiprocessing.active_children():
            child.kill()


def adopt_children(report: Callable[[Exception], None]) -> None:
    """Each process forked from this one ends with the executor, and gives its error to `report`."""
    multiprocessing.util.register_after_fork(_adopt, lambda adopt: adopt(report))


def _adopt(report: Callable[[Exception], None]) -> None:
    """Runs in the child, just before its own code."""
    child: Any = multiprocessing.current_process()
    run, executor = child.run, multiprocessing.parent_process()
    assert executor is not None

    def run_with_redacted_errors() -> None:
        try:
            run()
        except Exception as error:
            report(error)
            sys.exit(1)

    def end_with_executor() -> None:
        executor.join()  # one that is killed cannot end it, and could not listen on its port again
        os._exit(1)

    child.run = run_with_redacted_errors
    threading.Thread(target=end_with_executor, daemon=True).start()
