"""`ctx.http`: httpx clients bound to one call's hosts, deadline and trace, over shared connections."""

import asyncio
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import httpx
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from toolbus_executor.hosts import DEFAULT_PORTS, HostNotAllowed, Origin, Shares, require_declared

__all__ = ["Egress", "HostNotAllowed"]

# Counted over all hosts, because a wildcard lets a model choose any number of them.
IDLE_CONNECTIONS = 200

# Not the global propagator: that one would also send baggage to third parties.
_TRACE_CONTEXT = TraceContextTextMapPropagator()
_BY_METHOD: Any = None  # a client's `follow_redirects`, until its handler sets one


class Egress:
    """The connections of one executor. Clients made from it share nothing else."""

    def __init__(self) -> None:
        self._pool = _Pool(lambda: httpx.AsyncHTTPTransport(verify=self._tls), asyncio.Semaphore)
        self._blocking_pool = _Pool(lambda: httpx.HTTPTransport(verify=self._tls), threading.Semaphore)

    def warm_up(self) -> None:
        """Load what the first request would: a fifth of a second, for which it would hold up every call."""
        httpx.HTTPTransport(verify=self._tls).close()

    def client(self, hosts: Sequence[str], deadline: float, tenant: str, tool: str) -> httpx.AsyncClient:
        """A client for one call. `deadline` is in `time.monotonic()` seconds."""
        transport = _AsyncTransport(self._pool, _Bounds(hosts, deadline, tenant, tool))
        return _AsyncClient(transport=transport, timeout=None, follow_redirects=_BY_METHOD, trust_env=False)

    def blocking_client(self, hosts: Sequence[str], deadline: float, tenant: str, tool: str) -> httpx.Client:
        """The same for a plain `def` handler."""
        transport = _BlockingTransport(self._blocking_pool, _Bounds(hosts, deadline, tenant, tool))
        return _BlockingClient(
            transport=transport, timeout=None, follow_redirects=_BY_METHOD, trust_env=False
        )

    async def close(self) -> None:
        """Close idle connections now, and the others as their requests end."""
        for blocking in self._blocking_pool.close():
            blocking.close()
        for connection in self._pool.close():
            await connection.aclose()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        # Slow to load, so shared. SSL_CERT_FILE or SSL_CERT_DIR names a private authority.
        return httpx.create_ssl_context()


@dataclass(frozen=True, slots=True)
class _Bounds:
    """What one call allows. Transports apply it, so it also holds for each redirect and auth flow."""

    hosts: Sequence[str]
    deadline: float
    tenant: str
    tool: str

    def admit(self, request: httpx.Request) -> Origin:
        url = request.url
        origin = Origin(
            url.scheme, url.raw_host.decode().lower(), url.port or DEFAULT_PORTS.get(url.scheme, 0)
        )
        require_declared(origin, self.hosts)
        _TRACE_CONTEXT.inject(request.headers)
        return origin

    def time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise httpx.TimeoutException("The call's deadline has passed.")
        return left

    def cut_timeouts(self, request: httpx.Request) -> dict[str, float]:
        left = self.time_left()
        asked = request.extensions.get("timeout", {})
        timeouts = {
            phase: left if asked.get(phase) is None else min(asked[phase], left)
            for phase in ("pool", "connect", "write", "read")
        }
        request.extensions = {**request.extensions, "timeout": timeouts}
        return timeouts


class _Pool[Connection, Slots]:
    """Lends httpx transports, each to one request at a time, so that each holds one connection.

    httpx's own pool has one limit for all hosts, and its work per request is quadratic in its connections.
    """

    def __init__(self, connect: Callable[[], Connection], make_slots: Callable[[int], Slots]) -> None:
        self._connect = connect
        self.shares = Shares(make_slots)
        self._idle: list[tuple[Origin, Connection]] = []
        self._closed = False
        self._lock = threading.Lock()

    def take(self, origin: Origin) -> Connection:
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == origin:
                    return self._idle.pop(index)[1]
        return self._connect()

    def give_back(self, origin: Origin, connection: Connection) -> Connection | None:
        """Returns the connection, if any, that the caller must now close."""
        with self._lock:
            self._idle.append((origin, connection))
            if self._closed or len(self._idle) > IDLE_CONNECTIONS:
                return self._idle.pop(0)[1]
        return None

    def close(self) -> list[Connection]:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
        return [connection for _, connection in idle]


def _all_busy(origin: Origin) -> httpx.PoolTimeout:
    return httpx.PoolTimeout(f"All connections to {origin} that this call may use are busy.")


@dataclass
class _AsyncTransport(httpx.AsyncBaseTransport):
    pool: _Pool[httpx.AsyncHTTPTransport, asyncio.Semaphore]
    bounds: _Bounds

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin = self.bounds.admit(request)
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(self.bounds.cut_timeouts(request)["pool"]):
                    for slots in self.pool.shares.of(origin, self.bounds.tenant, self.bounds.tool):
                        await held.enter_async_context(slots)
            except TimeoutError:
                raise _all_busy(origin) from None
            self.bounds.cut_timeouts(request)
            connection = self.pool.take(origin)
            try:
                response = await connection.handle_async_request(request)
            except BaseException:
                await connection.aclose()
                raise
            held.push_async_callback(self._give_back, origin, connection)
            body = cast(httpx.AsyncByteStream, response.stream)
            held.push_async_callback(body.aclose)
            response.stream = _AsyncBody(body, self.bounds, held.pop_all())
        return response

    async def _give_back(self, origin: Origin, connection: httpx.AsyncHTTPTransport) -> None:
        if surplus := self.pool.give_back(origin, connection):
            await surplus.aclose()


@dataclass
class _BlockingTransport(httpx.BaseTransport):
    pool: _Pool[httpx.HTTPTransport, threading.Semaphore]
    bounds: _Bounds

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        origin = self.bounds.admit(request)
        ends = time.monotonic() + self.bounds.cut_timeouts(request)["pool"]
        with ExitStack() as held:
            for slots in self.pool.shares.of(origin, self.bounds.tenant, self.bounds.tool):
                if not slots.acquire(timeout=ends - time.monotonic()):
                    raise _all_busy(origin)
                held.callback(slots.release)
            self.bounds.cut_timeouts(request)
            connection = self.pool.take(origin)
            held.callback(self._give_back, origin, connection)
            response = connection.handle_request(request)
            body = cast(httpx.SyncByteStream, response.stream)
            held.callback(body.close)
            response.stream = _BlockingBody(body, self.bounds, held.pop_all())
        return response

    def _give_back(self, origin: Origin, connection: httpx.HTTPTransport) -> None:
        if surplus := self.pool.give_back(origin, connection):
            surplus.close()


@dataclass
class _AsyncBody(httpx.AsyncByteStream):
    """Holds the connection until closed. Watches the deadline, since a trickle trips no read timeout."""

    chunks: httpx.AsyncByteStream
    bounds: _Bounds
    held: AsyncExitStack

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self.chunks:
            self.bounds.time_left()
            yield chunk

    async def aclose(self) -> None:
        await self.held.aclose()


@dataclass
class _BlockingBody(httpx.SyncByteStream):
    chunks: httpx.SyncByteStream
    bounds: _Bounds
    held: ExitStack

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self.chunks:
            self.bounds.time_left()
            yield chunk

    def close(self) -> None:
        self.held.close()


def _with_redirects(request: httpx.Request, usual: bool, options: dict[str, Any]) -> dict[str, Any]:
    """A redirected POST may go on as a GET, whose success would pass for the write's."""
    asked = options.get("follow_redirects", httpx.USE_CLIENT_DEFAULT)
    if usual is _BY_METHOD and asked is httpx.USE_CLIENT_DEFAULT:
        options["follow_redirects"] = request.method in ("GET", "HEAD")
    return options


class _AsyncClient(httpx.AsyncClient):
    """Owns no connection, so a handler may open and close it as often as it likes."""

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        return await super().send(request, **_with_redirects(request, self.follow_redirects, options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def aclose(self) -> None:
        pass


class _BlockingClient(httpx.Client):
    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        return super().send(request, **_with_redirects(request, self.follow_redirects, options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass
