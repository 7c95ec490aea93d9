"""Starting the servers and clients of a benchmark, all on loopback, and ending them again."""

import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self

import psutil

from benchmarks.driver import Driver
from toolbus.local.dev import dev_stack
from toolbus.local.ports import HOST, free_port
from toolbus.local.process import Child, failure
from toolbus.local.servers import Redis

ROOT = Path(__file__).parent.parent
OUT = ROOT / "benchmarks" / "out"
_START_SECONDS = 120


class _Traces(BaseHTTPRequestHandler):
    """Takes OTLP exports, and counts their bytes."""

    protocol_version = "HTTP/1.1"
    received = 0

    def do_POST(self) -> None:
        _Traces.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.send_header("content-length", "0")
        self.end_headers()


@dataclass(frozen=True)
class Servers:
    """What clients and workers need to reach some servers, and the processes of those servers."""

    env: dict[str, str]
    pids: dict[str, int]

    def using(self, **env: str) -> Servers:
        return Servers(self.env | env, self.pids)


class Rig(ExitStack):
    """What is started through it ends with it. The data is on the checkout's disk, as with `toolbus dev`."""

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # else gigabytes of data would stay
        OUT.mkdir(exist_ok=True)
        self._root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="run-", dir=OUT)))
        return self

    @property
    def trace_bytes(self) -> int:
        return _Traces.received

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    def child(self, arguments: Sequence[str], env: Mapping[str, str], ready: str = "Ready") -> Child:
        """Run `python -m ...`, and wait until it prints `ready`."""
        child = Child([sys.executable, "-m", *arguments], self.folder(), environment(env))
        self.callback(child.close)
        for _ in range(_START_SECONDS * 50):
            if ready in child.output():
                return child
            if child.wait(0.02) is not None:
                break
        raise failure(f"{' '.join(arguments)} did not start", child)

    def driver(self, servers: Servers, module: str = "benchmarks.caller") -> Driver:
        return self.enter_context(closing(Driver(module, environment(servers.env), servers.pids)))

    def tracing(self) -> dict[str, str]:
        """Settings that sample 1% of traces, and export them to a receiver here."""
        receiver = self.enter_context(ThreadingHTTPServer((HOST, 0), _Traces))
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        self.callback(receiver.shutdown)
        return {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://{HOST}:{receiver.server_port}/v1/traces",
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.01",
        }

    def dev(self, full_compiler: bool = False) -> Servers:
        """The Kafka and Redis of `toolbus dev`."""
        folder = self.folder()
        env = self.enter_context(dev_stack(folder, full_compiler=full_compiler))
        pids = {
            name: child.pid
            for child in psutil.Process().children()
            for name in ("kafka", "redis")
            if Path(child.cwd()).is_relative_to(folder / name)
        }
        return Servers(env | self.tracing(), pids)

    def executor(self, servers: Servers, toolbox: str = "benchmarks.tools:tools", *options: str) -> Servers:
        executor = self.child(["toolbus", "run", toolbox, *options], servers.env)
        return Servers(servers.env, {"server": executor.pid, **servers.pids})

    def taskiq(self) -> Driver:
        redis = self.enter_context(Redis(self.folder(), {"appendonly": "no"}))
        assert redis.pid is not None
        env, module = {"BENCH_ADDRESS": redis.url}, "benchmarks.peers.taskiq"
        return self.driver(
            Servers(env, {"server": self.child([module], env).pid, "redis": redis.pid}), module
        )

    def fastapi(self) -> Driver:
        env, module = {"BENCH_ADDRESS": f"{HOST}:{free_port()}"}, "benchmarks.peers.fastapi"
        server = self.child([module], env, ready="Uvicorn running")
        return self.driver(Servers(env, {"server": server.pid}), module)


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """Settings of the shell must neither change the defaults nor point at other servers."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLBUS_", "OTEL_"))}
    return {**kept, "PYTHONPATH": str(ROOT), "no_proxy": HOST, **env}


@contextmanager
def profiled(pids: Mapping[str, int], name: str) -> Iterator[None]:
    """Record the client and the server with py-spy, as folded stacks."""
    spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if spy is None:
        raise SystemExit("--profile needs py-spy: install it with pip.")
    with Rig() as rig:
        spies = []
        for role in ("client", "server"):
            options = ["--nonblocking", "--gil", "--rate", "200", "--format", "raw", "--pid", str(pids[role])]
            command = [spy, "record", *options, "--output", str(OUT / f"profile-{name}-{role}.txt")]
            spies.append(rig.enter_context(closing(Child(command, rig.folder()))))
        yield
        for child in spies:
            child.send(signal.SIGINT)
            if child.wait(30) != 0:
                raise failure("py-spy failed", child)
