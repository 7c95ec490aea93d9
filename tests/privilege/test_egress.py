"""Every case runs on both clients, against loopback servers that the test starts."""

import asyncio
import ipaddress
import ssl
import time
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from opentelemetry.sdk.trace import TracerProvider

from toolbus_executor import egress as module
from toolbus_executor.egress import Egress, HostNotAllowed


class Backend:
    def __init__(self):
        self.requests, self.writers = [], []
        self.asked, self.hung_up = asyncio.Event(), asyncio.Event()

    async def serve(self, reader, writer):
        self.writers.append(writer)
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                self.requests.append(head)
                self.asked.set()
                await self.answer(head.split()[1], writer)
        except asyncio.IncompleteReadError, OSError:
            self.hung_up.set()

    async def answer(self, path, writer):
        if path.startswith("/to?"):
            writer.write(f"HTTP/1.1 302 Found\r\nLocation: {path[4:]}\r\nContent-Length: 0\r\n\r\n".encode())
        elif path == "/trickle":
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
            while not writer.is_closing():
                writer.write(b"x")
                await asyncio.sleep(0.01)
        elif path != "/hang":
            writer.write(b"HTTP/1.1 200 OK\r\nSet-Cookie: who=alice\r\nContent-Length: 2\r\n\r\nok")


@pytest.fixture
async def start():
    started = []

    async def start(tls=None):
        backend = Backend()
        server = await asyncio.start_server(backend.serve, "127.0.0.1", 0, ssl=tls)
        backend.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        started.append((server, backend))
        return backend

    yield start
    for server, backend in started:
        server.close()
        for writer in backend.writers:
            writer.transport.abort()


@pytest.fixture
async def egress(monkeypatch):
    # Loading the public authorities is slow, and no test here needs them.
    monkeypatch.setenv("SSL_CERT_DIR", "/nonexistent")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    egress = Egress()
    yield egress
    await egress.close()


@pytest.fixture(params=["async", "blocking"])
def get(request, egress):
    """One call's request, written as a handler would, closing its client."""

    def blocking(method, url, bounds, options):
        with egress.blocking_client(*bounds) as client:
            return client.request(method, url, **options)

    async def get(url, *backends, seconds=30, tenant="acme", tool="fetch", method="GET", **options):
        bounds = [backend.url for backend in backends], time.monotonic() + seconds, tenant, tool
        if request.param == "blocking":
            return await asyncio.to_thread(blocking, method, url, bounds, options)
        async with egress.client(*bounds) as client:
            return await client.request(method, url, **options)

    return get


async def test_calls_share_a_connection_but_no_cookies(start, get):
    api = await start()
    assert [(await get(api.url, api)).text for _ in range(3)] == ["ok"] * 3
    assert len(api.writers) == 1
    assert "alice" not in "".join(api.requests)


async def test_an_undeclared_host_sees_nothing(start, get):
    api, other = await start(), await start()
    for url in (other.url, f"{api.url}/to?{other.url}", other.url.replace("//", f"//{api.url[7:]}@")):
        with pytest.raises(HostNotAllowed, match=other.url):
            await get(url, api)
    with pytest.raises(HostNotAllowed):
        await get(other.url)
    assert other.writers == []


async def test_redirects_between_declared_hosts_are_followed(start, get):
    api, other = await start(), await start()
    assert (await get(f"{api.url}/to?{other.url}", api, other, auth=("u", "p"))).text == "ok"
    assert "Authorization" in api.requests[0]
    assert "Authorization" not in other.requests[0]


async def test_a_redirected_post_does_not_pass_for_done(start, get):
    api = await start()
    assert (await get(f"{api.url}/to?/new", api, method="POST")).status_code == 302
    assert len(api.requests) == 1
    assert (await get(f"{api.url}/to?/new", api, method="POST", follow_redirects=True)).text == "ok"


async def test_proxies_in_the_environment_are_ignored(start, get, monkeypatch):
    api, proxy = await start(), await start()
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    await get(api.url, api)
    assert (len(api.requests), proxy.writers) == (1, [])


async def test_the_current_span_is_sent(start, get):
    api = await start()
    with TracerProvider().get_tracer("test").start_as_current_span("call") as span:
        await get(api.url, api)
    context = span.get_span_context()
    assert f"traceparent: 00-{context.trace_id:032x}-{context.span_id:016x}-" in api.requests[0]


@pytest.mark.parametrize("path", ["/hang", "/trickle"])
async def test_the_deadline_outranks_the_handlers_timeout(start, get, path):
    api = await start()
    with pytest.raises(httpx.TimeoutException):
        await get(api.url + path, api, seconds=0.1, timeout=None)


async def test_a_shorter_timeout_is_kept(start, get):
    api = await start()
    with pytest.raises(httpx.TimeoutException):
        await get(f"{api.url}/hang", api, seconds=3600, timeout=0.02)


async def test_nothing_is_sent_after_the_deadline(start, get):
    api = await start()
    with pytest.raises(httpx.TimeoutException):
        await get(api.url, api, seconds=-1)
    assert api.writers == []


async def test_a_slow_host_uses_up_only_its_own_connections(start, get, monkeypatch):
    monkeypatch.setattr("toolbus_executor.hosts.CONNECTIONS_PER_HOST", 4)  # one for a tenant
    slow, fast = await start(), await start()
    hanging = asyncio.create_task(get(f"{slow.url}/hang", slow))
    await slow.asked.wait()
    with pytest.raises(httpx.PoolTimeout):
        await get(slow.url, slow, timeout=0.02)
    assert (await get(fast.url, fast)).text == "ok"
    slow.writers[0].close()
    with pytest.raises(httpx.RemoteProtocolError):
        await hanging
    assert (await get(slow.url, slow)).text == "ok"


async def test_no_tenant_or_tool_takes_all_of_a_hosts_connections(start, get, monkeypatch):
    monkeypatch.setattr("toolbus_executor.hosts.CONNECTIONS_PER_HOST", 4)
    api, hanging = await start(), []
    for tenant, tool, refused in [
        ("a", "slow", {"tenant": "a", "tool": "other"}),
        ("b", "slow", {"tenant": "c", "tool": "slow"}),
        ("c", "other", {"tenant": "c", "tool": "third"}),
        ("d", "third", {"tenant": "e", "tool": "fourth"}),
    ]:
        api.asked.clear()
        hanging.append(asyncio.create_task(get(f"{api.url}/hang", api, tenant=tenant, tool=tool)))
        await api.asked.wait()
        with pytest.raises(httpx.PoolTimeout):
            await get(api.url, api, timeout=0.01, **refused)
    for writer in api.writers:
        writer.close()
    await asyncio.gather(*hanging, return_exceptions=True)


@pytest.mark.parametrize("path", ["/hang", "/trickle"])
async def test_a_cancelled_call_frees_its_connection(start, egress, monkeypatch, path):
    monkeypatch.setattr("toolbus_executor.hosts.CONNECTIONS_PER_HOST", 4)  # one for a tenant
    api = await start()
    client = egress.client([api.url], time.monotonic() + 30, "acme", "fetch")
    cancelled = asyncio.create_task(client.get(api.url + path))
    await api.asked.wait()
    waiting = asyncio.create_task(client.get(api.url))
    await asyncio.sleep(0.02)
    cancelled.cancel()
    assert (await waiting).text == "ok"
    await api.hung_up.wait()


async def test_idle_connections_are_bounded_and_closed(start, get, egress, monkeypatch):
    monkeypatch.setattr(module, "IDLE_CONNECTIONS", 1)
    first, second = await start(), await start()
    await get(first.url, first)
    await get(second.url, second)
    await first.hung_up.wait()
    assert not second.hung_up.is_set()
    await egress.close()
    await second.hung_up.wait()


async def test_a_client_still_works_after_a_handler_closed_it(start, egress):
    api = await start()
    client = egress.client([api.url], time.monotonic() + 30, "acme", "fetch")
    for _ in range(2):
        async with client:
            assert (await client.get(api.url)).text == "ok"
        await client.aclose()


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "server.pem").write_bytes(signed.public_bytes(pem) + private)
    return tmp_path / "server.pem"


@pytest.mark.parametrize("trusted", [True, False])
async def test_tls_is_verified(start, get, certificate, monkeypatch, trusted):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    api = await start(tls)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (await get(api.url, api)).text == "ok"
    else:
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await get(api.url, api)
        assert api.requests == []


async def test_a_handler_may_turn_redirects_off(start, egress):
    api = await start()
    client = egress.client([api.url], time.monotonic() + 30, "acme", "fetch")
    client.follow_redirects = False
    assert (await client.get(f"{api.url}/to?/new")).status_code == 302
