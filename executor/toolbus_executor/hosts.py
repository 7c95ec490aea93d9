"""Which hosts a tool may reach, and over how many connections.

| Declaration | Allows |
|---|---|
| `api.example.com` | HTTPS on port 443 |
| `api.example.com:8443`, `[2001:db8::1]:8443` | HTTPS on that port |
| `*.example.com` | every name below example.com, at any depth, but not example.com itself |
| `http://127.0.0.1:8080` | plain HTTP on that port (80 if none is given) |

The rule is about names: it trusts DNS for the names that a tool declares.
"""

import re
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from toolbus_schemas.text import visible

DEFAULT_PORTS = {"https": 443, "http": 80}
# Counted for each host alone, so a slow one makes only its own callers wait.
CONNECTIONS_PER_HOST = 400


_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
# A wildcard needs two labels after it, the last not a number, so that it spans no TLD and no addresses.
_WILDCARD = rf"\*\.{_NAME}\.[a-z][a-z0-9-]*"
_DECLARATION = re.compile(
    rf"(?:(?P<scheme>https?)://)?(?P<host>{_NAME}|{_WILDCARD}|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{{1,5}}))?/?"
)
_PLAIN_NAME = re.compile(_NAME)


class HostNotAllowed(Exception):
    """A request, or a redirect, led to a host that the tool does not declare."""


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    def covers(self, other: Origin) -> bool:
        """For a wildcard."""
        return (
            (self.scheme, self.port) == (other.scheme, other.port)
            and other.host.endswith(self.host[1:])
            and _PLAIN_NAME.fullmatch(other.host) is not None
        )


class Shares[Semaphore]:
    """As with an executor's calls, a tenant may hold a quarter of a host's connections, and a tool half."""

    def __init__(self, make: Callable[[int], Semaphore]) -> None:
        self._make = make
        self._in_use: WeakValueDictionary[Hashable, Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, host: Hashable, tenant: str, tool: str) -> list[Semaphore]:
        """Acquire them in this order, so that who is over its share waits without holding a wider one."""
        parts = {(host, "tenant", tenant): 4, (host, "tool", tool): 2, host: 1}
        with self._lock:
            return [
                self._in_use.get(key)
                or self._in_use.setdefault(key, self._make(CONNECTIONS_PER_HOST // part))
                for key, part in parts.items()
            ]


def check_hosts(hosts: Iterable[str]) -> None:
    """Raise ValueError, naming the accepted forms, unless every declaration is well formed."""
    if isinstance(hosts, str):
        raise ValueError(f'hosts must be a list: write hosts=["{visible(hosts)}"].')
    for declaration in hosts:
        _parse(str(declaration))


def require_declared(origin: Origin, hosts: Iterable[str]) -> None:
    """Raise HostNotAllowed unless one of the declarations covers `origin`."""
    exact, wildcards = _declared(tuple(hosts))
    if origin not in exact and not any(wildcard.covers(origin) for wildcard in wildcards):
        raise HostNotAllowed(f"{visible(str(origin))} is not among the tool's declared hosts.")


@lru_cache(maxsize=4096)
def _declared(hosts: tuple[str, ...]) -> tuple[set[Origin], set[Origin]]:
    origins = set(map(_parse, hosts))
    wildcards = {origin for origin in origins if origin.host.startswith("*.")}
    return origins - wildcards, wildcards


def _parse(declaration: str) -> Origin:
    if found := _DECLARATION.fullmatch(declaration.lower()):
        scheme = found["scheme"] or "https"
        port = int(found["port"] or DEFAULT_PORTS[scheme])
        if 0 < port < 65536:
            return Origin(scheme, found["host"].strip("[]"), port)
    raise ValueError(
        f'"{visible(declaration)}" is not a host. Write "api.example.com", "*.example.com", '
        '"api.example.com:8443" or, for plain HTTP, "http://127.0.0.1:8080": '
        "no path or user, and an international name in its xn-- form."
    )
