"""Choose loopback ports, and the same ones again after a restart."""

import json
import random
import socket
import threading
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
PORTS_FILE = "ports.json"

# Below the ports that Linux and macOS give to outgoing connections, so that none takes a stopped server's.
CANDIDATES = range(20_000, 32_768)

_taken: set[int] = set()
_lock = threading.Lock()


def is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((HOST, port)):
        return True
    return False


def free_port() -> int:
    """Return a port that nothing listens on, and that this process has not handed out before."""
    with _lock:
        # Not the global generator: tests seed it, and two processes would then choose alike.
        shuffled = random.Random().sample(CANDIDATES, len(CANDIDATES))
        port = next(port for port in shuffled if port not in _taken and is_free(port))
        _taken.add(port)
        return port


def choose_ports(directory: Path, count: int) -> list[int]:
    """Return the ports last used in `directory`, or new ones if those are no longer free."""
    with suppress(FileNotFoundError, ValueError, KeyError):
        ports: list[int] = json.loads((directory / PORTS_FILE).read_bytes())["ports"]
        if len(ports) == count and all(map(is_free, ports)):
            _taken.update(ports)
            return ports
    return [free_port() for _ in range(count)]


def ports_record(ports: list[int]) -> str:
    return json.dumps({"version": 1, "ports": ports})
