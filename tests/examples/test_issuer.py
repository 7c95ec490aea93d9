"""The issuer example, against a JWKS on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from joserfc import jws, jwt
from joserfc.jwk import ECKey, OctKey, RSAKey
from joserfc.registry import HeaderParameter

from examples.issuer import oidc
from examples.issuer.app import create_app
from examples.meridian.database import EU
from examples.meridian.tools import tools
from toolbus import Issuer, Session, keyfiles
from toolbus_schemas.envelope import encode_base64

RSA = RSAKey.generate_key(2048, {"kid": "first"})
EC = ECKey.generate_key("P-256", {"kid": "second"})
SERVICES = {"chat-client": "agent", "mail-client": "mail"}


class IdentityProvider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Jwks)
        self.keys, self.fetches, self.status, self.ahead = [RSA], 0, 200, 0
        url = f"http://127.0.0.1:{self.server_port}/jwks"
        self.settings = oidc.Provider(
            issuer="https://id.test", audience="issuer", jwks_url=url, services=SERVICES
        )

    def clock(self):
        return time.time() + self.ahead

    def token(self, key=RSA, alg="RS256", **changed):
        claims = {
            "iss": "https://id.test",
            "aud": "issuer",
            "exp": int(self.clock()) + 3600,
            "sub": "u1",
            "azp": "chat-client",
            "tenant": EU,
            "roles": ["account:read"],
        } | changed
        given = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": alg, "kid": key.kid}, given, key, algorithms=[alg])


class Jwks(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += 1
        self.send_response_only(self.server.status)
        self.end_headers()
        self.wfile.write(
            json.dumps({"keys": [key.as_dict(private=False) for key in self.server.keys]}).encode()
        )


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with IdentityProvider() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def exchange_with(provider, issuer):
    transport = httpx.ASGITransport(create_app(provider.settings, issuer, provider.clock))

    async def exchange(token, **request):
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            return await http.post("/sessions", headers={"Authorization": f"Bearer {token}"}, **request)

    return exchange


@pytest.fixture
def exchange(provider, tmp_path):
    keyfiles.create(tmp_path / "keys", "tests")
    return exchange_with(provider, Issuer(keys=keyfiles.path_of(tmp_path / "keys", "issuer"), fleet="test"))


def session_in(response):
    assert (response.status_code, response.headers["cache-control"]) == (200, "no-store")
    return Session.loads(response.json()["session"])


async def test_a_token_becomes_a_session_that_the_fleet_takes(provider, fleet):
    await fleet.worker(tools)
    exchange = exchange_with(provider, fleet.issuer)
    first = session_in(await exchange(provider.token()))
    renewed = session_in(await exchange(provider.token(), json={"session_id": first.id}))
    client = await fleet.client()

    found = await client.run(first).call("lookup_account", {"accountId": "acct_eu_1"})
    refused = await client.run(first).call("get_expense_total", {"employee_id": "emp_1", "month": "2026-11"})

    assert (found.value["name"], refused.code) == ("Nordlicht Logistik", "FORBIDDEN")
    assert (await client.run(renewed).result(found.call_id)).value == found.value


async def test_a_session_is_the_tokens_and_ends_with_it(provider, exchange):
    ends = int(time.time()) + 120
    session = session_in(await exchange(provider.token(exp=ends, aud=["other", "issuer"], kind="operator")))

    assert (session.tenant, session.user, session.roles) == (EU, "u1", ("account:read",))
    assert (session.service, session.kind) == ("agent", "agent")
    assert session.expires_at <= ends + 1  # an envelope's expiry is rounded up


@pytest.mark.parametrize(
    "changed",
    [
        {"iss": "https://other.test"},
        {"iss": None},
        {"aud": "another-api"},
        {"aud": None},
        {"exp": 1_700_000_000},
        {"exp": None},
        {"nbf": 9_000_000_000},
        {"sub": None},
        {"tenant": None},
        {"roles": "admin"},
        {"alg": "RS512"},
        {"key": ECKey.generate_key("P-256", {"kid": "first"}), "alg": "ES256"},
        {"key": RSAKey.generate_key(2048, {"kid": "first"})},
        {"key": OctKey.import_key("k" * 32, {"kid": "first"}), "alg": "HS256"},
    ],
)
async def test_a_wrong_token_is_refused(provider, exchange, changed):
    assert (await exchange(provider.token(**changed))).status_code == 401


async def test_a_missing_claim_is_named(provider, exchange):
    assert "tenant, azp." in (await exchange(provider.token(tenant=None, azp=None))).text


async def test_a_providers_own_header_is_ignored_unless_it_is_critical(provider, exchange):
    claims = jwt.decode(provider.token(), RSA).claims
    lax = jws.JWSRegistry(strict_check_header=False, header_registry={"own": HeaderParameter("", "str")})
    for more, status in (({}, 200), ({"crit": ["own"]}, 401)):
        token = jwt.encode({"alg": "RS256", "kid": RSA.kid, "own": "x"} | more, claims, RSA, registry=lax)
        assert (await exchange(token)).status_code == status


async def test_what_is_no_signed_token_is_refused(provider, exchange):
    claims = provider.token().split(".")[1]
    headers = [b'{"alg":"none","kid":"first"}', b"[]", b'["alg"]', b'{"alg":"RS256","kid":[]}', b"{}"]
    tokens = ["", "a.b.c", *(f"{encode_base64(header)}.{claims}." for header in headers)]

    assert {(await exchange(token)).status_code for token in tokens} == {401}
    assert (await exchange(provider.token(exp=int(time.time()) - 5))).status_code == 401
    assert (await exchange(provider.token(azp="some-other-app"))).status_code == 403


@pytest.mark.parametrize("other", [{"sub": "u2"}, {"tenant": "meridian-us"}, {"azp": "mail-client"}])
async def test_only_its_owner_renews_a_session(provider, exchange, other):
    body = {"session_id": session_in(await exchange(provider.token())).id}

    assert (await exchange(provider.token(**other), json=body)).status_code == 403
    renewed = session_in(await exchange(provider.token(roles=[]), json=body))
    assert (renewed.id, renewed.roles) == (body["session_id"], ())


async def test_the_body_can_ask_for_nothing_else(provider, exchange):
    token = provider.token()
    for body in ({"roles": ["admin"]}, {"kind": "approver"}, {"ttl": 86400}, {"session_id": "mine"}, []):
        assert (await exchange(token, json=body)).status_code == 400
    assert (await exchange(token, content=b" " * 2000)).status_code == 413


async def test_keys_rotate_without_a_restart(provider, exchange):
    session_in(await exchange(provider.token()))
    provider.keys = [RSA, EC]
    for _ in range(5):
        assert (await exchange(provider.token(EC, "ES256"))).status_code == 401
    assert provider.fetches == 1

    provider.ahead += oidc.REFETCH_SECONDS
    session_in(await exchange(provider.token(EC, "ES256")))

    provider.keys = [EC]
    provider.ahead += oidc.KEYS_SECONDS + 1
    assert (await exchange(provider.token())).status_code == 401


async def test_old_keys_are_not_trusted_while_the_provider_is_down(provider, exchange):
    session_in(await exchange(provider.token()))
    provider.status = 500
    session_in(await exchange(provider.token()))

    provider.ahead += oidc.KEYS_SECONDS + 1
    assert (await exchange(provider.token())).status_code == 503
    provider.status = 200
    provider.ahead += oidc.REFETCH_SECONDS
    session_in(await exchange(provider.token()))


def test_keys_come_only_over_https():
    with pytest.raises(ValueError, match="use https"):
        oidc.Provider(issuer="i", audience="a", jwks_url="http://id.test/jwks", services={})
