"""`toolbus run` as a process: probes, logs, signals and children."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from opentelemetry import trace

from tests.fleet import until
from tests.operations.served import TARGET, WATCHED, Port
from toolbus.local.ports import free_port
from toolbus.local.servers import Redis
from toolbus.serving.board import Board, Report
from toolbus_executor.worker import Status


async def entered(run, tool, gate):
    call = asyncio.create_task(run.call(tool, {"path": str(gate)}))
    await until(gate.exists)
    return call


async def pids(fleet, client):
    """Of the processes that answer; these sessions cover every partition."""
    runs = [client.run(fleet.session(session_id=f"s{number}")) for number in range(8)]
    return {result.value for result in await asyncio.gather(*(run.call("pid") for run in runs))}


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_probes_tell_a_blocked_loop_from_an_outage_and_a_drain(fleet, tmp_path):
    with Redis(tmp_path / "redis") as redis:
        executor = fleet.spawn(TARGET, **WATCHED, TOOLBUS_STALL_SECONDS="3", TOOLBUS_REDIS=redis.url)
        port, gate = Port(await executor.ready()), tmp_path / "gate"
        run = (await fleet.client()).run(fleet.session())
        await until(lambda: port.says("/readyz", "ok"))
        assert (await port.get("/other")).status_code == 404

        blocking = await entered(run, "block", gate)
        await until(lambda: port.says("/livez", "event loop has been blocked"))
        assert await port.says("/readyz", "event loop has been blocked")
        gate.unlink()
        await blocking
        await until(lambda: port.says("/livez", "ok"))

        redis.kill()
        await until(lambda: port.says("/readyz", "Redis does not answer"))
        assert await port.says("/livez", "ok")
        redis.start()
        await until(lambda: port.says("/readyz", "ok"))

        writing = await entered(run, "hold", gate)
        executor.process.terminate()
        await until(lambda: port.says("/readyz", "draining"))
        assert await port.says("/livez", "ok")
        gate.unlink()
        assert (await writing).effect == "applied"
        assert await asyncio.to_thread(executor.process.wait, 60) == 0


def test_a_stuck_consumer_fails_both_probes_unless_it_is_starting_or_draining():
    now = 0
    board = Board(2, stall_seconds=30, clock=lambda: now)
    well, stuck = (Status(True, flag, 0, 0, 0, 0) for flag in (False, True))
    now = 1000
    board.post(0, Report("serving", well))
    assert (board.not_live(), board.not_ready()) == ([], ["process 2: starting"])
    board.post(1, Report("serving", stuck))
    assert board.not_live() == board.not_ready() == ["process 2: the Kafka consumer is stuck"]
    board.post(1, Report("draining", stuck))
    now += 10
    assert (board.not_live(), len(board.not_ready())) == ([], 2)
    now += 30
    assert board.not_live() == ["process 1: the event loop has been blocked for 40 s"]


async def test_json_logs_carry_the_trace_and_a_hung_thread_does_not_hold_up_the_exit(fleet, tmp_path):
    executor = await fleet.spawn(TARGET, TOOLBUS_LOG_FORMAT="json", TOOLBUS_DRAIN_SECONDS="0").ready()
    run = (await fleet.client()).run(fleet.session())
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, True))):
        assert (await run.call("pid")).ok
    hanging = await entered(run, "hang", tmp_path / "gate")
    assert await executor.stop() == 0
    hanging.cancel()
    [line] = [line for line in map(json.loads, executor.log.splitlines()) if line["logger"] == "shop"]
    assert line["trace_id"] == f"{0xABC:032x}"


def test_an_executor_may_open_as_many_files_as_its_system_allows():
    code = """
import asyncio, resource
from toolbus.serving import run_loop
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200))
run_loop(asyncio.sleep(0))
print(*resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "200 200\n"


@pytest.mark.parametrize("processes", ["1", "2"])
async def test_an_exit_in_a_task_of_a_tool_fails_only_that_call(fleet, processes):
    executor = await fleet.spawn(TARGET, "--processes", processes).ready()
    run = (await fleet.client()).run(fleet.session())
    assert (await run.call("leave")).code == "TOOL_FAILED"
    assert (await run.call("pid")).ok
    assert await executor.stop() == 0


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("killed", [False, True])
async def test_a_signal_for_a_tools_child_reaches_only_it_and_none_outlives_the_executor(
    fleet, killed, method
):
    executor = await fleet.spawn(TARGET).ready()
    run = (await fleet.client()).run(fleet.session())
    exit_code, left = (await run.call("fork", {"method": method})).value
    child = psutil.Process(left)
    assert exit_code == -signal.SIGTERM
    assert (await run.call("pid")).ok and "Draining" not in executor.log
    if killed:
        executor.process.kill()
    else:
        assert await executor.stop() == 0
    await until(lambda: gone(child))


async def test_a_tools_child_outlasts_ctrl_c_and_what_it_logs_or_raises_is_redacted(fleet):
    executor = await fleet.spawn(
        "tests.operations.served:forking", TOOLBUS_SECRET_KEY="sk-0123456789"
    ).ready()
    run = (await fleet.client()).run(fleet.session())
    for done, method in enumerate(["fork", "forkserver", "spawn"], 1):
        assert (await run.call("fork_and_fail", {"method": method})).value == 1
        assert executor.log.count("[redacted]") == 2 * done and "sk-0123456789" not in executor.log


async def test_a_secret_of_several_lines_is_redacted_in_a_childs_exception_group(fleet):
    secret = "first-0123\nsecond-4567"
    executor = await fleet.spawn("tests.operations.served:forking", TOOLBUS_SECRET_KEY=secret).ready()
    run = (await fleet.client()).run(fleet.session())
    for done, method in enumerate(["fork", "forkserver", "spawn"], 1):
        assert (await run.call("fork_and_fail_in_a_group", {"method": method})).value == 1
        assert executor.log.count("ValueError: [redacted]") == done
    assert not any(line in executor.log for line in secret.splitlines())


async def test_processes_share_a_port_and_one_that_dies_is_replaced_and_all_drain(fleet, tmp_path):
    executor = await fleet.spawn(TARGET, "--processes", "2", **WATCHED).ready()
    port, client = Port(executor), await fleet.client()
    rounds = 0

    async def both_answer():
        nonlocal rounds
        rounds += 1
        found = await pids(fleet, client)
        return len(found) == 2 and found

    first = await until(both_answer)

    async def all_counted():
        samples = await port.samples()
        counts = [s.value for s in samples if s.name == "toolbus_calls_total" and s.labels["tool"] == "pid"]
        return sum(counts) >= 8 * rounds  # a rebalance may answer a call twice

    await until(all_counted)
    os.kill(victim := first.pop(), signal.SIGKILL)
    await until(lambda: port.shows(1, "toolbus_process_restarts_total"))
    assert await all_counted()
    assert await port.says("/livez", "ok")
    assert f"process {victim} ended by signal 9" in executor.log
    await until(lambda: port.says("/readyz", "ok"))
    assert first < await until(both_answer)

    children = psutil.Process(executor.process.pid).children()
    writing = await entered(client.run(fleet.session()), "hold", gate := tmp_path / "gate")
    executor.process.send_signal(signal.SIGINT)
    await until(lambda: "Waiting for 1 running calls" in executor.log)
    assert await port.says("/readyz", "draining")
    gate.unlink()
    assert (await writing).effect == "applied"
    assert await asyncio.to_thread(executor.process.wait, 60) == 0
    await until(lambda: all(map(gone, children)))


async def test_no_child_outlives_a_killed_parent_even_if_it_is_frozen(fleet, tmp_path):
    executor = await fleet.spawn(TARGET, "--processes", "2").ready()
    children = psutil.Process(executor.process.pid).children()
    blocking = await entered((await fleet.client()).run(fleet.session()), "freeze", tmp_path / "gate")
    executor.kill()
    await until(lambda: all(map(gone, children)))
    blocking.cancel()
    assert len(children) >= 2


@pytest.mark.parametrize("processes", ["1", "2"])
async def test_a_lifespan_that_fails_is_one_line_without_its_secret(fleet, processes):
    target = TARGET.replace(":tools", ":with_secret")
    ran = await fleet.command(
        "run", target, "--processes", processes, TOOLBUS_SECRET_DATABASE="hunter2hunter2"
    )
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1), ran.stderr
    assert ran.stderr.startswith("toolbus: The executor cannot start: ConnectionError: the database refuses")
    assert "served.py, line" in ran.stderr
    assert "hunter2" not in ran.stderr


async def test_other_failures_to_start_are_one_line_too(fleet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for env, code, cause in [
            ({"TOOLBUS_HTTP_PORT": str(taken.getsockname()[1])}, 2, "TOOLBUS_HTTP_PORT"),
            ({"TOOLBUS_REDIS": f"redis://127.0.0.1:{free_port()}"}, 2, "TOOLBUS_REDIS"),
            ({"TOOLBUS_FLEET": "no-topics"}, 1, "toolbus topics apply"),
        ]:
            ran = await fleet.command("run", TARGET, **env)
            assert (ran.returncode, ran.stderr.count("\n"), cause in ran.stderr) == (code, 1, True), (
                ran.stderr
            )


async def test_a_signal_ends_a_start_that_hangs(fleet, tmp_path):
    executor = fleet.spawn(TARGET, **WATCHED, SLOW_START=str(gate := tmp_path / "gate"))
    await until(gate.exists)
    assert await Port(executor).says("/readyz", "starting")
    assert await Port(executor).says("/livez", "ok")
    assert await executor.stop() == 0
    assert "Ready" not in executor.log


def test_serving_imports_no_exporter_until_it_is_asked_for():
    program = "import sys, toolbus.serving.processes; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"prometheus_client", "opentelemetry.exporter", "toolbus.serving.otlp"} & set(
        loaded.stdout.split()
    )


async def test_a_second_ctrl_c_abandons_the_running_calls(fleet, tmp_path):
    executor = await fleet.spawn(TARGET).ready()
    writing = await entered((await fleet.client()).run(fleet.session()), "hold", tmp_path / "gate")

    executor.process.send_signal(signal.SIGINT)
    await until(lambda: "Waiting for 1 running calls of hold." in executor.log)
    executor.process.send_signal(signal.SIGINT)

    assert await asyncio.to_thread(executor.process.wait, 60) == 0
    assert "Abandoning 1 calls" in executor.log
    writing.cancel()
