"""The blocking client, on real Kafka and Redis."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
from opentelemetry import trace

from tests.fleet import ROOT, until
from tests.providers.test_dispatch import NUMBER, response_of
from toolbus import Approval, BlockingClient, BusError, Refused, Run, SettingsError, Toolbox
from toolbus.client.blocking import BlockingApprovals, BlockingOperator, BlockingRun
from toolbus.client.desks import Approvals, Operator

FORKS = """
import gc, os, sys
from toolbus import BlockingClient, Issuer

client = BlockingClient("agent")
session = Issuer().issue(tenant="acme", user="u1", roles=[], service="agent")
run = client.run(session)
print(run.call("echo", {"n": 1}).value, flush=True)
client._lock.acquire()  # as another thread may, at the moment of the fork
if os.fork() == 0:
    try:
        run.call("echo", {"n": 0})
    except RuntimeError as error:
        print(error)
    del run
    gc.collect()
    print(client.run(session).call("echo", {"n": 2}).value)
    sys.exit()
client._lock.release()
print(os.wait()[1], run.call("echo", {"n": 3}).value)
"""

INTERRUPTS = """
import signal, sys
from toolbus import BlockingClient, Issuer

run = BlockingClient("agent").run(Issuer().issue(tenant="acme", user="u1", roles=[], service="agent"))
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    run.call_all([("hang", {"n": 1}), ("echo", {"n": 2})], step="s")
except KeyboardInterrupt:
    print(run.call("echo", {"n": 3}).value, flush=True)
    sys.stdin.read()
    print(run.call_all([("echo", {"n": 4})], step="s")[0].value)
"""

ENDS = """
import multiprocessing
from toolbus import BlockingClient, Issuer

client = BlockingClient("agent")

def work():
    run = client.run(Issuer().issue(tenant="acme", user="u1", roles=[], service="agent"))
    run.call_all([("hang", {"n": 1}), ("echo", {"n": 2})], step="s", wait=0)
    print("leaving", flush=True)
"""

LEAVES = """
import atexit, time
from toolbus import BlockingClient, Issuer

now = [time.time()]
issuer = Issuer(clock=lambda: now[0])
issue = lambda: issuer.issue(tenant="acme", user="u1", roles=[], service="agent", session_id="s", ttl=3600)
client = BlockingClient("agent")
run = client.run(issue(), refresh=issue)
run.call_all([("hang", {"n": 1}), ("echo", {"n": 2})], step="s", wait=0)
now[0] -= 3570
run._target.session = issue()  # due for renewal by the time that the second call's turn comes
now[0] += 3570
atexit.register(print, "leaving", flush=True)
"""


@pytest.fixture
async def served(fleet):
    ran, release, tools = [], asyncio.Event(), Toolbox()

    async def echo(ctx, args):
        ran.append(args["n"])
        return args["n"]

    async def hang(ctx, args):
        ran.append("hang")
        await release.wait()

    for name, handler, more in [
        ("echo", echo, {}),
        ("hang", hang, {}),
        ("risky", echo, {"approval": Approval(roles=[])}),
    ]:
        tools.add(
            name, description="A test.", schema=NUMBER, handler=handler, effect="write", roles=[], **more
        )
    await fleet.worker(tools)
    client = BlockingClient("agent", fleet=fleet.name, kafka=fleet.env["TOOLBUS_KAFKA"], create_topics=True)
    yield SimpleNamespace(client=client, ran=ran, release=release)
    release.set()
    await asyncio.to_thread(client.close)


@pytest.mark.parametrize(
    "plain, blocking", [(Run, BlockingRun), (Approvals, BlockingApprovals), (Operator, BlockingOperator)]
)
def test_it_has_the_same_methods(plain, blocking):
    assert {name for name in vars(plain) if not name.startswith("_")} <= vars(blocking).keys()


async def test_many_threads_share_one_client_and_one_run(fleet, served):
    session, start = fleet.session(max_rounds=999, max_calls=999), threading.Barrier(32)

    def calls(thread):
        start.wait()  # so that they race to connect
        run = served.client.run(session, id="shared")
        return [run.call("echo", {"n": thread * 5 + n}).value for n in range(5)]

    with ThreadPoolExecutor(32) as pool:
        answers = await asyncio.gather(*(asyncio.wrap_future(pool.submit(calls, n)) for n in range(32)))
    assert [n for answer in answers for n in answer] == sorted(served.ran) == list(range(160))
    assert [thread.name for thread in threading.enumerate()].count("toolbus-client") == 1


async def test_a_script_dispatches_approves_renews_and_gets_its_errors(fleet, served):
    parent = trace.SpanContext(0xABC, 0xDEF, False, trace.TraceFlags(trace.TraceFlags.SAMPLED))

    def script(client):
        short = fleet.session(ttl=0.01, session_id="s")
        run = client.run(short, refresh=lambda: fleet.session(session_id="s"))
        threading.Event().wait(1)
        assert len(run.tools("anthropic")) == 3
        assert run.session is not short
        [held] = run.dispatch(response_of("anthropic", [("risky", {"n": 7})])[0]).results
        assert (
            client.approvals(fleet.session(user="b", kind="approver"))
            .decide(held.approval_id, approve=True)
            .ok
        )
        assert run.resume(held.call_id).value == 7

        assert run.call("echo", {"n": "x"}).code == "INVALID_ARGS"
        with pytest.raises(ValueError, match="not the call_id"):
            run.result("call_1")
        with pytest.raises(TypeError, match="nonsense"):
            run.call("echo", nonsense=1)
        with pytest.raises(Refused):
            client.approvals(fleet.session()).list()
        with trace.use_span(trace.NonRecordingSpan(parent)):
            return run.call("echo", {"n": 8}).call_id

    call_id = await asyncio.to_thread(script, served.client)
    [event] = await until(lambda: fleet.audit(call_id=call_id))
    assert int(event["trace_id"], 16) == parent.trace_id


async def test_closing_answers_the_calls_in_flight(fleet, served):
    run = await asyncio.to_thread(served.client.run, fleet.session())
    calls = [("hang", {"n": 1}), ("echo", {"n": 2})]
    waiting = asyncio.create_task(asyncio.to_thread(run.call_all, calls, step="s"))
    await until(lambda: served.ran)
    await asyncio.to_thread(served.client.close)
    assert [(r.code, r.effect) for r in await waiting] == [
        ("OUTCOME_UNKNOWN", "unknown"),
        ("CANCELLED", "none"),
    ]
    with pytest.raises(RuntimeError, match="closed"):
        run.call("echo", {"n": 3})
    assert "toolbus-client" not in [thread.name for thread in threading.enumerate()]


def python(fleet, script):
    command, pipe = [sys.executable, "-c", script], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | fleet.env, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)


async def test_a_forked_worker_connects_anew_and_leaves_its_parent_alone(fleet, served):
    with python(fleet, FORKS) as process:
        out, _ = await asyncio.to_thread(process.communicate)
    assert out.splitlines() == [
        "1",
        "This run belongs to the process before the fork. Start one here.",
        "2",
        "0 3",
    ]


async def test_an_interrupted_round_sends_no_more_of_its_calls(fleet, served):
    with python(fleet, INTERRUPTS) as process:
        await until(lambda: served.ran)
        process.send_signal(2)
        assert await asyncio.to_thread(process.stdout.readline) == "3\n"
        served.release.set()
        assert await asyncio.to_thread(process.communicate) == ("4\n", None)
    assert served.ran == ["hang", 3, 4]


@pytest.mark.parametrize(
    "program",
    [LEAVES, ENDS + 'multiprocessing.get_context("fork").Process(target=work).start()'],
    ids=["even if their envelope must be renewed", "in a forked worker"],
)
async def test_the_exit_sends_pending_calls(fleet, served, program):
    with python(fleet, program) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "leaving\n"
        served.release.set()
        await asyncio.to_thread(process.communicate)
    await until(lambda: served.ran == ["hang", 2])


async def test_an_exit_by_ctrl_c_sends_no_pending_call(fleet, served):
    with python(fleet, ENDS + "work()\nraise KeyboardInterrupt") as process:
        await asyncio.to_thread(process.communicate)  # it does not wait for the write that hangs
    await until(lambda: served.ran)
    assert served.ran == ["hang"]


async def test_settings_are_read_once(fleet, served, monkeypatch):
    served.client.close()
    monkeypatch.setattr("toolbus.client.ClientSettings", None)
    result = await asyncio.to_thread(lambda: served.client.run(fleet.session()).call("echo", {"n": 1}))
    assert result.value == 1


async def test_ctrl_c_closes_without_sending_pending_calls(fleet, served):
    def interrupted():
        with suppress(KeyboardInterrupt), served.client as client:
            client.run(fleet.session()).call_all([("hang", {"n": 1}), ("echo", {"n": 2})], step="s", wait=0)
            raise KeyboardInterrupt

    await asyncio.to_thread(interrupted)
    await until(lambda: served.ran)
    assert served.ran == ["hang"]


def test_a_client_that_cannot_start_says_why_and_leaves_no_thread(kafka, fleet_name):
    with pytest.raises(SettingsError, match="service"):
        BlockingClient(kafka=kafka.bootstrap)
    with (
        pytest.raises(BusError, match="results"),
        BlockingClient("agent", fleet=fleet_name, kafka=kafka.bootstrap),
    ):
        pass
    assert "toolbus-client" not in [thread.name for thread in threading.enumerate()]


async def test_an_exit_in_refresh_reaches_its_caller_and_the_client_goes_on(fleet, served):
    def script(client):
        run = client.run(fleet.session(ttl=0.01), refresh=lambda: sys.exit("signed out"))
        threading.Event().wait(1)
        with pytest.raises(SystemExit, match="signed out"):
            run.call("echo", {"n": 1})
        return client.run(fleet.session()).call("echo", {"n": 2}).value

    assert await asyncio.to_thread(script, served.client) == 2


def test_green_threads_are_refused(monkeypatch):
    client, ident = BlockingClient("agent", kafka="127.0.0.1:1"), threading.get_ident
    monkeypatch.setattr(threading, "get_ident", lambda: ident())
    with pytest.raises(RuntimeError, match="needs real threads"), client:
        pass
