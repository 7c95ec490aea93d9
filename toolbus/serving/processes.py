"""Several executor processes under one parent, which holds the port and replaces a child that dies.

The parent runs no tool code, so nothing that a tool does can stop it from answering probes.
"""

import fcntl
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from queue import SimpleQueue

from toolbus_schemas.logs import configure_logging
from toolbus_schemas.settings import ExecutorSettings

from .board import Board, Report
from .errors import EXPLAINED, ExecutorFailed
from .executor import execute, run_loop, start_logging
from .loading import load_toolbox
from .monitor import monitored

log = logging.getLogger("toolbus")

# A fork would copy the parent's threads' locks and its listening socket.
_CONTEXT = multiprocessing.get_context("spawn")
_LONGEST_PAUSE_SECONDS = 30
_STEADY_SECONDS = 60  # a child that lived this long is replaced at once


@dataclass
class _Slot:
    number: int
    process: BaseProcess | None = None
    pipe: Connection | None = None
    starts_at: float = 0
    pause: float = 0
    has_served: bool = False  # this child or an earlier one
    error: Exception | None = None


def supervise(target: str, settings: ExecutorSettings, processes: int) -> None:
    """Run until SIGTERM or SIGINT, and then until every child has drained."""
    configure_logging(settings.log_level, settings.log_format)
    parent = _Parent(target, settings, processes)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: parent.stop())
    with monitored(parent.board, settings):
        parent.run()


class _Parent:
    def __init__(self, target: str, settings: ExecutorSettings, processes: int) -> None:
        self.board = Board(processes, settings.stall_seconds)
        self._target, self._settings = target, settings
        self._slots = [_Slot(number) for number in range(processes)]
        self._failure: Exception | None = None

    def stop(self) -> None:
        self.board.draining = True

    def run(self) -> None:
        told = False
        while not self.board.draining or any(slot.process for slot in self._slots):
            wait([slot.pipe for slot in self._slots if slot.pipe], timeout=0.1)
            tell = self.board.draining and not told
            told |= tell
            for slot in self._slots:
                if slot.process:
                    if tell:
                        slot.process.terminate()
                    self._look_after(slot, slot.process)
                elif not self.board.draining and time.monotonic() >= slot.starts_at:
                    self._start(slot)
        if self._failure:
            raise self._failure

    def _start(self, slot: _Slot) -> None:
        slot.pipe, theirs = _CONTEXT.Pipe(duplex=False)
        slot.process = _CONTEXT.Process(target=_child, args=(self._target, self._settings, theirs))
        slot.starts_at, slot.error = time.monotonic(), None
        with theirs:
            slot.process.start()

    def _look_after(self, slot: _Slot, process: BaseProcess) -> None:
        code = process.exitcode  # first, so that all it said before it ended is read below
        while slot.pipe and slot.pipe.poll():
            try:
                self._hear(slot, slot.pipe.recv())
            except EOFError, OSError:
                slot.pipe = None
        if code is not None:
            slot.process = slot.pipe = None
            self._ended(slot, process.pid, code)

    def _hear(self, slot: _Slot, message: Report | Exception) -> None:
        if isinstance(message, Exception):
            slot.error = message
            return
        self.board.post(slot.number, message)
        if message.phase == "serving" and not slot.has_served:
            slot.has_served = True
            if all(other.has_served for other in self._slots):
                log.info("Ready: %d processes serve the fleet %s.", len(self._slots), self._settings.fleet)

    def _ended(self, slot: _Slot, pid: int | None, code: int) -> None:
        how = f"by signal {-code}" if code < 0 else f"with code {code}"
        error = slot.error or ExecutorFailed(f"The executor process {pid} ended {how}.")
        if self.board.draining:
            # One that was still starting has no handler for the signal, and nothing to drain.
            if code not in (0, -signal.SIGTERM):
                self._failure = self._failure or error
        elif not slot.has_served:
            self._failure = error
            self.stop()
        else:
            steady = time.monotonic() - slot.starts_at > _STEADY_SECONDS
            slot.pause = 0 if steady else min(2 * slot.pause or 0.5, _LONGEST_PAUSE_SECONDS)
            slot.starts_at = time.monotonic() + slot.pause
            log.error("%s Another process starts in %g s.", error, slot.pause)
        self.board.ended(slot.number, replaced=not self.board.draining)


def _child(target: str, settings: ExecutorSettings, pipe: Connection) -> None:
    _die_with_parent()
    multiprocessing.set_start_method(None, force=True)  # tools get Python's default, as with one process
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the parent too, which passes it on
    # Through a thread, so that a parent that stands still cannot block the event loop.
    messages: SimpleQueue[Report | Exception | None] = SimpleQueue()
    sender = threading.Thread(target=_send_all, args=(messages, pipe), daemon=True)
    sender.start()
    code = 1
    try:
        toolbox = load_toolbox(target)
        run_loop(execute(toolbox, settings, start_logging(toolbox, settings), messages.put))
        code = 0
    except EXPLAINED as error:
        messages.put(error)
    messages.put(None)
    sender.join(5)
    sys.stdout.flush()
    os._exit(code)  # a normal exit would wait for a handler's hung thread


def _send_all(messages: SimpleQueue[Report | Exception | None], pipe: Connection) -> None:
    try:
        for message in iter(messages.get, None):
            pipe.send(message)
    except OSError:
        os._exit(1)  # the parent has gone


def _die_with_parent() -> None:
    """When the parent's end of this pipe closes, Linux sends SIGIO, which ends even a child that hangs.

    Elsewhere the child ends when its next report cannot be sent.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
