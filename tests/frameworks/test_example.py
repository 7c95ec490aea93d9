"""examples/agent, on its script and on a stand-in for OpenAI's server."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from examples.agent.__main__ import main
from examples.meridian.tools import tools


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "TOOLBUS_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("sys.argv", ["agent"])


@pytest.mark.parametrize("on_fleet", [False, True])
async def test_it_runs_offline(on_fleet, fleet, monkeypatch, capsys):
    if on_fleet:
        await fleet.worker(tools)
        for name, value in fleet.env.items():
            monkeypatch.setenv(name, value)
    capsys.readouterr()
    await main()
    first, second, own, foreign = capsys.readouterr().out.splitlines()
    assert (first, second) == ("'lookup_account': OK", "'lookup_account': NOT_FOUND")
    assert json.loads(own)["id"] == "acct_eu_1"
    assert foreign.startswith("Error NOT_FOUND")
    assert bool(await fleet.audit(tool="lookup_account")) == on_fleet


async def test_with_a_key_it_asks_the_provider(monkeypatch, capsys):
    function = {"name": "lookup_account", "arguments": '{"accountId": "acct_eu_1"}'}
    replies = [
        {"tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"content": "Fine.\a"},
    ]
    requests = []

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            message = {"role": "assistant", **replies.pop(0)}
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        try:
            await main()
        finally:
            server.shutdown()
    assert capsys.readouterr().out == "'lookup_account': OK\nFine.\n"
    assert [tool["function"]["name"] for tool in requests[0]["tools"]] == ["lookup_account"]
    result = requests[1]["messages"][-1]
    assert (result["tool_call_id"], json.loads(result["content"])["id"]) == ("a", "acct_eu_1")
