"""What MCP adds to a call: `python -m benchmarks.mcp`.

One call at a time, with 5 and with 500 tools, over stdio and HTTP. `toolbus mcp` is set beside a plain
`run.call`, and beside the same SDK and transport with a local tool. Its cost is what exceeds their sum.
That difference also holds what any tool that waits costs the SDK, whose code runs slower after a pause. So it
is also set beside a server written by hand, whose local tool makes the `run.call`.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import mcp
import psutil
import uvloop
from mcp import types
from mcp.client.oauth import BearerAuth
from mcp.server import Server
from mcp.server.stdio import stdio_server

from benchmarks import report, workload
from benchmarks.rig import Rig, Servers, environment
from benchmarks.stats import Figure, Spread, number
from benchmarks.workload import Account, LookupArgs
from toolbus import Client, Context, Issuer, Session, Toolbox
from toolbus.local.ports import HOST, free_port
from toolbus.mcp.settings import McpSettings
from toolbus.mcp.transports import http_app, listen, run_app

SIZES = (5, 500)
TARGET_MS = 0.5
TURN_CALLS = 25  # the paths take short turns, since the machine's speed drifts by more than their difference
PLAIN = "run.call"
_numbers = itertools.count()


async def lookup(ctx: Context[None], args: LookupArgs) -> Account:
    """Read one account."""
    return await workload.lookup_account(args)


def names(size: int) -> list[str]:
    return [*(f"other_{index}" for index in range(1, size)), "lookup_account"]


def toolbox() -> Toolbox:
    """A session's roles decide how many of these it has."""
    tools = Toolbox()
    for name in names(max(SIZES)):
        tools.tool(name=name, effect="read", roles=[] if name in names(min(SIZES)) else ["many"])(lookup)
    return tools


tools = toolbox()


async def serve_by_hand(size: int, port: int) -> None:
    session = Session.loads(os.environ["TOOLBUS_SESSION"])
    async with Client("bench") as client:

        async def relay(arguments: Any) -> types.CallToolResult:
            result = await client.run(session).call("lookup_account", arguments)
            return answer(result.text, result.value)

        await serve_local(size, port, relay)


async def look_up(arguments: Any) -> types.CallToolResult:
    account = await workload.lookup_account(LookupArgs.model_validate(arguments))
    return answer(account.model_dump_json(), account.model_dump())


def answer(text: str, value: Any) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=value)


async def serve_local(
    size: int, port: int, tool: Callable[[Any], Awaitable[types.CallToolResult]] = look_up
) -> None:
    """The SDK at its leanest: its low-level server, set up as `toolbus mcp` sets it up."""
    listing = [types.Tool(name=name, input_schema=LookupArgs.model_json_schema()) for name in names(size)]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listing)

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        return await tool(params.arguments)

    server = Server(
        "local", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=lambda _: None
    )
    workload.collect_rarely()
    if port:
        listener = listen(McpSettings.model_construct(mcp_port=port))
        print("Ready", flush=True)
        await run_app(http_app(server), listener)
    else:
        async with stdio_server() as (read, write):
            await server.run(read, write, server.create_initialization_options())


@dataclass
class Path:
    """One way to make a call, the processes it keeps busy, and its milliseconds a call in each repeat."""

    call: Callable[[workload.Call], Awaitable[Any]]
    pids: list[int]
    times: dict[str, list[float]] = field(default_factory=lambda: {"p50": [], "CPU": []})

    async def take_turn(self) -> tuple[list[float], float]:
        """The seconds of each call, and the CPU of them all."""
        took, before = [], self._cpu()
        for call in map(workload.Lookup(), itertools.islice(_numbers, TURN_CALLS)):
            start = time.perf_counter()
            value = await self.call(call)
            took.append(time.perf_counter() - start)
            call.check("OK", value)
        return took, self._cpu() - before

    def record(self, turns: Sequence[tuple[list[float], float]]) -> None:
        took = [seconds for calls, _ in turns for seconds in calls]
        self.times["CPU"].append(sum(cpu for _, cpu in turns) * 1000 / len(took))
        self.times["p50"].append(statistics.median(took) * 1000)

    def _cpu(self) -> float:
        return time.process_time() + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.pids)


async def through_mcp(stack: AsyncExitStack, client: mcp.Client, size: int, pids: list[int]) -> Path:
    before = set(psutil.Process().children())
    await stack.enter_async_context(client)
    assert len((await client.list_tools()).tools) == size

    async def call(call: workload.Call) -> Any:
        return (await client.call_tool(call.tool, call.arguments)).structured_content

    return Path(call, [*pids, *(child.pid for child in set(psutil.Process().children()) - before)])


async def paths_for(size: int, rig: Rig, servers: Servers, stack: AsyncExitStack) -> dict[str, Path]:
    env, executor = servers.env, [servers.pids["server"]]
    session: Session = Issuer(keys=env["TOOLBUS_ISSUER_KEYS"]).issue(
        tenant="acme", user="u1", roles=["many"] * (size > min(SIZES)), service="bench", ttl=7200
    )
    client = await stack.enter_async_context(Client("bench", kafka=env["TOOLBUS_KAFKA"], create_topics=True))

    async def plain(call: workload.Call) -> Any:
        return (await client.run(session).call(call.tool, call.arguments)).value

    paths = {PLAIN: Path(plain, executor)}
    for name, module, fleet in (
        ("local", ["benchmarks.mcp", "--local", str(size)], []),
        ("by hand", ["benchmarks.mcp", "--local", str(size), "--by-hand"], executor),
        ("toolbus", ["toolbus", "mcp"], executor),
    ):
        given = {"TOOLBUS_SESSION": session.dumps()}
        own = environment(env | given)
        stdio = mcp.StdioServerParameters(command=sys.executable, args=["-m", *module], env=own)
        paths[f"stdio, {name}"] = await through_mcp(stack, mcp.Client(stdio), size, fleet)

        port = free_port()
        # Over HTTP the gateway takes the session from each request.
        settings = {"TOOLBUS_SERVICE": "bench"} if name == "toolbus" else given
        server = rig.child([*module, "--http", "--port", str(port)], env | settings)
        http = mcp.Client(f"http://{HOST}:{port}/mcp", auth=BearerAuth(session.dumps()))
        paths[f"HTTP, {name}"] = await through_mcp(stack, http, size, [server.pid, *fleet])
    return paths


def added(paths: dict[str, Path], transport: str, less: Sequence[str], kind: str) -> Spread:
    parts = (paths[name].times[kind] for name in (f"{transport}, toolbus", *less))
    return Spread.of(whole - sum(rest) for whole, *rest in zip(*parts, strict=True))


async def compare(rig: Rig, servers: Servers, calls: int, repeats: int) -> None:
    figures, rows = [], []
    for size in SIZES:
        async with AsyncExitStack() as stack:
            paths = await paths_for(size, rig, servers, stack)
            workload.collect_rarely()
            for repeat in range(repeats + 1):  # the first warms up
                turns = [[await p.take_turn() for p in paths.values()] for _ in range(calls // TURN_CALLS)]
                for path, *own in zip(paths.values(), *turns, strict=True) if repeat else ():
                    path.record(own)
        for name, path in paths.items():
            rows.append((str(size), name, *(str(Spread.of(times)) for times in path.times.values())))
        for transport in ("stdio", "HTTP"):
            for less in ((f"{transport}, local", PLAIN), (f"{transport}, by hand",)):
                p50, cpu = (added(paths, transport, less, kind) for kind in ("p50", "CPU"))
                name = f"{size} tools, to {' and '.join(less)}"
                detail = f"{number(p50.low)} to {number(p50.high)}; CPU {number(cpu.median)} ms"
                figures.append(Figure(name, p50.median, "ms", "<=", TARGET_MS, detail))
    report.table("One call, in ms. CPU leaves out Kafka and Redis.", ("Tools", "Path", "p50", "CPU"), rows)
    report.show("Added by `toolbus mcp`", figures)
    report.save("mcp", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="3 repeats of 200 calls, not 7 of 1,000")
    parser.add_argument("--local", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--by-hand", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--http", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.local:
        uvloop.run((serve_by_hand if options.by_hand else serve_local)(options.local, options.port))
        return
    os.environ["no_proxy"] = HOST
    with Rig() as rig:
        dev = rig.dev()
        # Nothing is traced, since the local server and this client would export nothing.
        untraced = Servers(
            {name: value for name, value in dev.env.items() if not name.startswith("OTEL_")}, {}
        )
        servers = rig.executor(untraced, "benchmarks.mcp:tools")
        uvloop.run(compare(rig, servers, *((200, 3) if options.quick else (1000, 7))))


if __name__ == "__main__":
    main()
