"""The life of one server process: its directory, its ports, starting and stopping."""

import fcntl
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol, Self

from toolbus.local import programs
from toolbus.local.ports import HOST, PORTS_FILE, choose_ports, is_free, ports_record
from toolbus.local.process import Child, LocalError, Process, failure

START_SECONDS = 120
STOP_SECONDS = 10


class Runner(Protocol):
    """Where servers run. Each program gets `directory` to work in, and this machine's loopback."""

    def kafka(self, arguments: Sequence[str], directory: Path) -> Process:
        """Start Java with Kafka on its class path."""

    def redis(self, arguments: Sequence[str], directory: Path) -> Process:
        """Start redis-server."""


class LocalRunner:
    """Runs servers as children of this process, and fetches their programs if need be."""

    def __init__(self, progress: programs.Progress = programs.quiet, *, tools: bool = False) -> None:
        self._progress = progress
        self._tools = tools

    def kafka(self, arguments: Sequence[str], directory: Path) -> Child:
        java = programs.java(self._progress)
        jars = programs.kafka_jars(self._progress, tools=self._tools)
        return Child([str(java), "-cp", str(jars / "*"), *arguments], directory)

    def redis(self, arguments: Sequence[str], directory: Path) -> Child:
        return Child([str(programs.redis_server(self._progress)), *arguments], directory)


class Service(ABC):
    """Something that runs for the length of a `with` block."""

    @abstractmethod
    def start(self) -> None:
        """Return once it answers. If that fails, nothing is left running."""

    @abstractmethod
    def stop(self) -> None:
        """Return once it has ended. Its ports and data stay, for the next start."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Node(Service):
    """One server process. Clients connect to the first of its ports."""

    def __init__(self, name: str, directory: Path | str, ports: int) -> None:
        self.name = name
        self.directory = Path(directory).absolute()
        self.ports = choose_ports(self.directory, ports)
        self.port = self.ports[0]
        self.address = f"{HOST}:{self.port}"
        self.process: Process | None = None
        self.frozen = False
        self._held = ExitStack()

    @abstractmethod
    def spawn(self) -> Process:
        """Prepare the directory and start the program."""

    @abstractmethod
    def answers(self) -> bool:
        """Say whether it serves clients now."""

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.wait(0) is None

    @property
    def awake(self) -> bool:
        """Whether it was started, and has been neither stopped, killed nor frozen since."""
        return self.process is not None and not self.frozen

    @property
    def pid(self) -> int | None:
        return self.process.pid if isinstance(self.process, Child) else None

    def start(self) -> None:
        start_together([self])

    def launch(self) -> None:
        """Start without waiting for an answer."""
        if self.running:
            return
        self.kill()
        self.directory.mkdir(parents=True, exist_ok=True)
        lock = self._held.enter_context((self.directory / "server.lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LocalError(f"{self.name} is already running in {self.directory}.") from None
        # Else the program that has the port could answer in this one's place.
        if busy := [port for port in self.ports if not is_free(port)]:
            raise LocalError(f"{self.name} cannot start: another program has taken port {busy[0]}.")
        (self.directory / PORTS_FILE).write_text(ports_record(self.ports))
        self.process = self.spawn()
        self._held.callback(self.process.close)

    def stop(self) -> None:
        try:
            if self.process is not None:
                self.process.send(signal.SIGTERM)
                self.thaw()
                self.process.wait(STOP_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        """End it as a crash would."""
        self.process = None
        self.frozen = False
        self._held.close()

    def freeze(self) -> None:
        if self.process is not None:
            self.process.send(signal.SIGSTOP)
            self.frozen = True

    def thaw(self) -> None:
        if self.process is not None and self.frozen:
            self.process.send(signal.SIGCONT)
            self.frozen = False


def start_together(nodes: Sequence[Node]) -> None:
    """Launch every node before waiting for any: they start side by side, and may need each other."""
    stopped = [node for node in nodes if not node.running]
    try:
        for node in stopped:
            node.launch()
        deadline = time.monotonic() + START_SECONDS
        while waiting := [node for node in stopped if not node.answers()]:
            for node in stopped:
                assert node.process is not None
                if (status := node.process.wait(0)) is not None:
                    raise failure(f"{node.name} exited with status {status} as it started", node.process)
                if node in waiting and time.monotonic() > deadline:
                    raise failure(f"{node.name} did not answer within {START_SECONDS} s", node.process)
            time.sleep(0.03)
    except BaseException:
        for node in stopped:
            node.kill()
        raise
