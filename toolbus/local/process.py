"""Child processes that never outlive this one, and that Ctrl-C in its terminal does not reach."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

LOG = "output.log"

# The guard leads the child's process group and waits on a pipe that only this process holds. However this
# process ends, the pipe closes and the guard kills the group. Unlike PR_SET_PDEATHSIG, that works on macOS
# and is not tied to the spawning thread. HUP is what an orphaned group gets when a member is frozen.
GUARD = "trap '' HUP INT TERM; read -r line; kill -s KILL 0"


class LocalError(RuntimeError):
    """A program could not be fetched, or a server did not start."""


class Process(Protocol):
    """A program that was started, on this machine or in a container."""

    def wait(self, timeout: float) -> int | None:
        """Return the exit status, or None if it still runs after `timeout` seconds."""

    def send(self, number: signal.Signals) -> None:
        """Send a signal, unless it has ended."""

    def output(self) -> str:
        """Return what it has printed."""

    def close(self) -> None:
        """Kill whatever is left of it."""


class Child:
    """A program that runs in `directory` and appends its output to a log there."""

    def __init__(self, command: Sequence[str], directory: Path, env: Mapping[str, str] | None = None) -> None:
        self._log = directory / LOG
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            with self._log.open("ab") as log:
                self._log_start = log.tell()
                self._child = subprocess.Popen(
                    command,
                    cwd=directory,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._guard.pid,
                )
        except OSError as error:
            self._guard.communicate()
            raise LocalError(f"Cannot run {command[0]}: {error}") from error
        self.pid = self._child.pid

    def wait(self, timeout: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._child.wait(timeout)
        return None

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def output(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        if self._guard.returncode is None:
            self._guard.communicate()


def failure(what: str, process: Process) -> LocalError:
    """Say what went wrong, with the end of the output. Stack frames would crowd out the cause."""
    lines = [line for line in process.output().splitlines() if line.strip() and not line.startswith("\tat ")]
    tail = "".join(f"\n  {line[:500]}" for line in lines[-20:])
    return LocalError(f"{what}. Its output ends:{tail}" if tail else f"{what}. It printed nothing.")


def finish(what: str, process: Process, timeout: float) -> str:
    """Wait for a program that must succeed, and return its output."""
    with closing(process):
        status = process.wait(timeout)
        if status is None:
            raise failure(f"{what} took more than {timeout:.0f} s", process)
        if status != 0:
            raise failure(f"{what} failed with status {status}", process)
        return process.output()
