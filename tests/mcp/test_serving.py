"""`toolbus mcp` as a process, on real Kafka and Redis."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import jsonschema
import mcp
import pytest
from mcp.client.oauth import BearerAuth

from tests.fleet import ROOT, until
from tests.mcp.shop import SEAT, Shop, about
from toolbus import Issuer, SettingsError, keyfiles
from toolbus.mcp.settings import McpSettings
from toolbus.mcp.transports import serve_http, serve_stdio

SCHEMAS = ROOT.parent / "shared" / "data" / "mcp-schema"
COMMAND = [sys.executable, "-m", "toolbus", "mcp"]
TOKEN = "t" * 32
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
async def shop(fleet):
    shop = Shop()
    await fleet.worker(shop.tools)
    return shop


def agent_env(fleet, **more):
    """No keys and no Redis."""
    names = ("TOOLBUS_FLEET", "TOOLBUS_KAFKA", "TOOLBUS_CREATE_TOPICS")
    return {"TOOLBUS_ENV_FILE": os.devnull, **{name: fleet.env[name] for name in names}, **more}


def over_stdio(fleet, mode="auto", **env):
    server = mcp.StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], env=agent_env(fleet, **env))
    return mcp.Client(server, mode=mode)


@asynccontextmanager
async def over_http(fleet, **env):
    log = fleet.folder / "mcp.log"
    with log.open("w") as out:
        command = [*COMMAND, "--http", "--port", "0"]
        process = subprocess.Popen(command, env=os.environ | agent_env(fleet, **env), stderr=out)
    try:
        await until(lambda: "Ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield re.search(r"http://127\.0\.0\.1:\d+/mcp", log.read_text())[0]
    finally:
        process.terminate()
        await asyncio.to_thread(process.wait, 60)
    assert process.returncode == 0
    assert "tbs1." not in log.read_text()
    assert "Traceback" not in log.read_text()


async def post(url, bearer, method="tools/list", params=None, version="2025-11-25", **headers):
    params = dict(params or {})
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": version, **headers}
    if bearer:
        headers["authorization"] = f"Bearer {bearer}"
    if version >= "2026":
        headers |= {"mcp-method": method} | ({"mcp-name": params["name"]} if "name" in params else {})
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    async with httpx.AsyncClient(timeout=60) as http:
        return await http.post(url, json=body, headers=headers)


async def test_stdio_follows_a_renewed_file_and_dedupes_across_processes(fleet, shop):
    session, file = fleet.session(), fleet.folder / "session"
    async with over_stdio(fleet, "legacy", TOOLBUS_SESSION=session.dumps()) as client:
        assert (await client.call_tool("book", SEAT)).structured_content == {"user": "u1", "number": 1}

    file.write_bytes(f"\ufeff{session.dumps()}\r\n".encode())
    async with over_stdio(fleet, TOOLBUS_MCP_SESSION_FILE=str(file)) as client:
        resent = await client.call_tool("book", SEAT, meta={"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"})
        assert (about(resent)["replayed"], shop.ran) == (True, ["book"])
        (event,) = await until(lambda: fleet.audit(call_id=about(resent)["callId"]))
        assert event["trace_id"] == TRACE

        renewed = fleet.session(roles=["admin"], session_id=session.id).dumps()
        file.write_text(renewed[:100])
        assert about(await client.call_tool("audit", SEAT))["code"] == "FORBIDDEN"
        file.write_text(renewed, encoding="utf-16")
        with pytest.raises(mcp.MCPError, match="is not UTF-8 text"):
            await client.call_tool("audit", SEAT)
        file.write_text(renewed)
        assert about(await client.call_tool("audit", SEAT))["code"] == "OK"
        file.unlink()
        with pytest.raises(mcp.MCPError, match="TOOLBUS_MCP_SESSION_FILE cannot be read"):
            await client.call_tool("look", SEAT)


async def test_http_with_a_token_checks_credential_host_origin_and_size(fleet, shop):
    session = fleet.session().dumps()
    env = {"TOOLBUS_MCP_TOKEN": TOKEN, "TOOLBUS_MCP_ALLOWED_ORIGINS": "https://a.test, https://b.test"}
    async with over_http(fleet, TOOLBUS_SESSION=session, **env) as url:
        for mode in ("auto", "legacy"):
            async with mcp.Client(url, auth=BearerAuth(TOKEN), mode=mode) as client:
                assert about(await client.call_tool("book", SEAT))["effect"] == "applied"

        book = ("tools/call", {"name": "book", "arguments": {"seat": "2B"}})
        refused = [
            await post(url, None, *book),
            await post(url, TOKEN[:-1], *book),
            await post(url, session, *book),
            await post(url, TOKEN, *book, host="rebound.test"),
            await post(url, TOKEN, *book, origin="https://c.test"),
            await post(url, TOKEN, "tools/call", {"name": "book", "arguments": {"seat": "x" * 2**20}}),
        ]
        assert [response.status_code for response in refused] == [401, 401, 401, 421, 403, 413]
        assert (await post(url, TOKEN, origin="https://b.test")).status_code == 200
    assert shop.ran == ["book"]


async def test_over_http_each_request_can_bring_its_session(fleet, shop):
    keyfiles.create(fleet.folder / "other", "tests")
    stranger = Issuer(keys=keyfiles.path_of(fleet.folder / "other", "issuer"), fleet=fleet.name)
    past = Issuer(keys=fleet.env["TOOLBUS_ISSUER_KEYS"], fleet=fleet.name, clock=lambda: 1.7e9)
    who = {"tenant": "acme", "user": "u1", "roles": [], "service": "agent"}
    wrong = [stranger.issue(**who), past.issue(**who), fleet.session(service="other")]

    async with over_http(fleet, TOOLBUS_SERVICE="agent") as url:
        for user in ("ada", "ben"):
            async with mcp.Client(url, auth=BearerAuth(fleet.session(user=user).dumps())) as client:
                assert (await client.call_tool("book", SEAT)).structured_content["user"] == user

        # Meanwhile a genuine session keeps the listing for these roles in the cache.
        genuine = fleet.session().dumps()
        assert "book" in (await post(url, genuine)).text
        responses = await asyncio.gather(post(url, "nonsense"), *(post(url, s.dumps()) for s in wrong))
        assert [response.status_code for response in responses] == [401] * 4


@pytest.mark.skipif(not SCHEMAS.is_dir(), reason="MCP's schemas are not in ../shared/data")
async def test_answers_fit_the_published_schemas(fleet, shop):
    async with over_http(fleet, TOOLBUS_SERVICE="agent") as url:
        for version in ("2025-11-25", "2026-07-28"):
            schema, bearer = (
                json.loads((SCHEMAS / version / "schema.json").read_text()),
                fleet.session().dumps(),
            )
            calls = [
                {"name": name, "arguments": SEAT} for name in ("book", "book", "pay", "browse", "nothing")
            ]
            requests = [
                ("tools/list", {}, "ListToolsResult"),
                *(("tools/call", c, "CallToolResult") for c in calls),
            ]
            for method, params, kind in requests:
                body = (await post(url, bearer, method, params, version)).json()
                for name, value in ((kind, body["result"]), ("JSONRPCResultResponse", body)):
                    jsonschema.Draft202012Validator(schema | {"$ref": f"#/$defs/{name}"}).validate(value)


@pytest.mark.parametrize(
    ("serve", "given", "named"),
    [
        (serve_stdio, {}, "set TOOLBUS_SESSION or TOOLBUS_MCP_SESSION_FILE"),
        (serve_stdio, {"session": "tbs1.cut"}, "TOOLBUS_SESSION: This is not a whole session"),
        (serve_stdio, {"session": "s", "mcp_session_file": __file__}, "so is TOOLBUS_SESSION"),
        (serve_http, {"session": "whole"}, "HTTP needs a credential"),
        (serve_http, {"session": "whole", "mcp_token": "short"}, "TOOLBUS_MCP_TOKEN"),
        (serve_http, {"mcp_token": TOKEN}, "neither TOOLBUS_SESSION"),
    ],
)
async def test_unsafe_or_missing_settings_are_refused_by_name(tmp_path, monkeypatch, serve, given, named):
    monkeypatch.chdir(tmp_path)
    if given.get("session") == "whole":
        keyfiles.create(tmp_path / "keys", "tests")
        issuer = Issuer(keys=keyfiles.path_of(tmp_path / "keys", "issuer"))
        given = given | {"session": issuer.issue(tenant="t", user="u", roles=[], service="agent").dumps()}

    with pytest.raises(SettingsError, match=named):
        await serve(McpSettings.load(kafka="127.0.0.1:1", **given))


def test_leaving_loopback_takes_the_names_that_clients_use():
    with pytest.raises(SettingsError, match="TOOLBUS_MCP_ALLOWED_HOSTS"):
        McpSettings.load(kafka="127.0.0.1:1", mcp_host="0.0.0.0")
