"""What each way of calling adds to a plain `run.call`: python -m benchmarks.adapters [--quick] [--json FILE]

One call is in flight, except where a row says otherwise. The cases take turns, and each figure is a median.
A framework's time is that of a whole agent run on a scripted model, divided by its calls. Its adapter adds
that time, less a plain `run.call`, less the same run with local tools. That difference also holds what any
tool that waits costs a framework, whose code runs slower after a pause. So each adapter is also set beside
local tools that make the `run.call` themselves.
"""

import argparse
import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import agents
import pydantic_ai
import uvloop
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from rich.console import Console
from rich.table import Table

from benchmarks.adapter_tools import ANSWER, SIZES, names
from toolbus import BlockingClient, Client, Issuer
from toolbus.frameworks import langgraph as for_langgraph
from toolbus.frameworks import openai_agents as for_openai
from toolbus.frameworks import pydantic_ai as for_pydantic
from toolbus.local.dev import dev_stack

CALLS = 5  # in a run, one for each response
IN_FLIGHT = 32
ARGUMENTS = '{"account": "acct_1"}'
MOST_ADDED_MS = 0.5


async def local(account: str) -> str:
    """Read one account."""
    return ANSWER


def relay(client, session):
    async def by_hand(account: str) -> str:
        """Read one account."""
        return (await client.run(session).call("read_0", {"account": account})).text

    return by_hand


class Script(agents.Model):
    """The SDK's own scripted model copies every request, which would drown the figures."""

    async def get_response(self, system_instructions, input, *_, **__):
        if (made := len(input) // 2) < CALLS:
            item = ResponseFunctionToolCall(
                type="function_call", name="read_0", arguments=ARGUMENTS, call_id=f"c{made}"
            )
        else:
            text = ResponseOutputText(type="output_text", text=input[-1]["output"], annotations=[])
            item = ResponseOutputMessage(
                id="m", type="message", role="assistant", status="completed", content=[text]
            )
        return agents.ModelResponse([item], agents.Usage(), None)

    def stream_response(self, *_, **__):
        raise NotImplementedError


def openai_agents(client, session, size, tool=None):
    if tool is None:
        agent = for_openai.FleetAgent(name="a", model=Script(), client=client, session=session)
    else:
        tools = [agents.function_tool(tool, name_override=name) for name in names(size)]
        agent = agents.Agent(name="a", model=Script(), tools=tools)

    async def once():
        assert (await agents.Runner.run(agent, "Go.")).final_output == ANSWER

    return once


def pydantic(client, session, size, tool=None):
    async def script(messages, info):
        if len(messages) // 2 < CALLS:
            return ModelResponse([ToolCallPart("read_0", ARGUMENTS)])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    if tool is None:
        more = {"capabilities": [for_pydantic.FleetTools(client, session)]}
    else:
        more = {"tools": [pydantic_ai.Tool(tool, name=name) for name in names(size)]}
    agent = pydantic_ai.Agent(FunctionModel(script), **more)

    async def once():
        assert (await agent.run("Go.")).output == ANSWER

    return once


def langgraph(client, session, size, tool=None):
    async def script(state):
        if len(messages := state["messages"]) // 2 < CALLS:
            call = {"name": "read_0", "args": json.loads(ARGUMENTS), "id": "c"}
            return {"messages": [AIMessage("", tool_calls=[call])]}
        return {"messages": [AIMessage(messages[-1].content)]}

    if tool is None:
        fleet = for_langgraph.FleetTools(client, session)
        node, route = fleet.node, fleet.route
    else:
        node = ToolNode([StructuredTool.from_function(coroutine=tool, name=name) for name in names(size)])
        route = tools_condition
    builder = StateGraph(MessagesState).add_node("model", script).add_node("tools", node)
    builder.add_edge(START, "model").add_conditional_edges("model", route).add_edge("tools", "model")
    graph = builder.compile(checkpointer=(saver := InMemorySaver()))

    async def once():
        state = await graph.ainvoke({"messages": [("user", "Go.")]}, {"configurable": {"thread_id": "t"}})
        assert state["messages"][-1].content == ANSWER
        saver.delete_thread("t")

    return once


FRAMEWORKS = {"Agents SDK": openai_agents, "pydantic-ai": pydantic, "LangGraph": langgraph}


def direct_cases(client, blocking, session, pool):
    """Name, and a function that makes `CALLS` calls or rounds, or that many on each of 32 lanes."""

    async def call():
        run = client.run(session)
        for _ in range(CALLS):
            assert (await run.call("read_0", ARGUMENTS)).ok

    def dispatch(count):
        calls = [{"id": "c", "function": {"name": "read_0", "arguments": ARGUMENTS}}] * count

        async def once():
            run = client.run(session)
            for _ in range(CALLS):
                round_ = await run.dispatch({"role": "assistant", "tool_calls": calls})
                assert all(result.ok for result in round_.results)

        return once

    def blocking_calls():
        run = blocking.run(session)
        for _ in range(CALLS):
            assert run.call("read_0", ARGUMENTS).ok

    def on_thread():
        return asyncio.wrap_future(pool.submit(blocking_calls))

    def lanes(once):
        return lambda: asyncio.gather(*(once() for _ in range(IN_FLIGHT)))

    return {
        "run.call": call,
        "dispatch": dispatch(1),
        "dispatch of 8": dispatch(8),
        "blocking": on_thread,
        "32 in flight": lanes(call),
        "32 threads": lanes(on_thread),
    }


async def measure(cases, turns):
    """Milliseconds of wall clock and of this process's CPU, for one call or round."""
    samples = defaultdict(list)
    for turn in range(-turns // 4, turns):  # the turns below zero warm up
        if turn == 0:
            gc.collect()
            gc.freeze()  # or a full collection would walk three frameworks, at the cost of whichever case ran
        for name, once in cases.items():
            wall, cpu = time.perf_counter(), time.process_time()
            await once()
            if turn >= 0:
                samples[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    return {
        name: {
            kind: median(times) * 1000 / CALLS / (IN_FLIGHT if name.startswith("32") else 1)
            for kind, times in zip(("ms", "cpu_ms"), zip(*pairs, strict=True), strict=True)
        }
        for name, pairs in samples.items()
    }


def rows(size, times):
    def row(name, beside="", met=None):
        return {"tools": size, "case": name, **times[name], "beside": beside, "met": met}

    def added(name, *less):
        return {kind: times[name][kind] - sum(times[n][kind] for n in less) for kind in ("ms", "cpu_ms")}

    def adds(more):
        return f"adds {more['ms']:.2f} ms ({more['cpu_ms']:.2f} CPU)"

    yield row("run.call")
    for name in ("dispatch", "blocking"):
        yield row(name, adds(added(name, "run.call")))
    ratio = times["dispatch of 8"]["ms"] / times["run.call"]["ms"]
    yield row("dispatch of 8", f"{ratio:.2f}x one call; at most 2x", ratio <= 2)
    yield row("32 in flight")
    share = times["32 in flight"]["ms"] / times["32 threads"]["ms"]
    yield row("32 threads", f"{share:.2f}x the async rate; at least 0.5x", share >= 0.5)
    for name in FRAMEWORKS:
        yield row(f"{name}, local")
        yield row(f"{name}, by hand")
        for less in (("local", "run.call"), ("by hand",)):
            more = added(name, *(f"{name}, {part}" for part in less))
            yield row(name, f"{adds(more)} to {' and '.join(less)}", more["ms"] <= MOST_ADDED_MS)


async def run(turns, warm_up):
    found = []
    with BlockingClient("bench") as blocking, ThreadPoolExecutor(IN_FLIGHT) as pool:
        async with Client("bench") as client:
            for size in SIZES:
                roles = [f"up-to-{each}" for each in SIZES if each <= size]
                session = Issuer().issue(tenant="acme", user="u", roles=roles, service="bench", ttl=3600)
                assert len(await client.run(session).catalog()) == size  # which waits for the executor
                cases = direct_cases(client, blocking, session, pool)
                ends = time.monotonic() + (warm_up if size == SIZES[0] else 0)
                while time.monotonic() < ends:
                    await cases["32 in flight"]()
                times = await measure(cases, turns * 2)
                # Each framework by itself, so that one's garbage is not collected on another's time.
                for name, build in FRAMEWORKS.items():
                    group = {
                        f"{name}, local": build(client, session, size, local),
                        f"{name}, by hand": build(client, session, size, relay(client, session)),
                        f"{name}, run.call": cases["run.call"],  # again, since the machine's speed drifts
                        name: build(client, session, size),
                    }
                    times |= await measure(group, turns)
                found += rows(size, times)
    return found


@contextmanager
def executor(log):
    command = [sys.executable, "-m", "toolbus", "run", "benchmarks.adapter_tools:tools"]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            while "Ready" not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="few turns and little warm-up: rough figures")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to this file")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the executor is stopped too
    agents.set_tracing_disabled(True)
    with TemporaryDirectory() as folder, dev_stack(Path(folder), full_compiler=not options.quick) as settings:
        os.environ.update(settings, LANGSMITH_TRACING_V2="false", LANGSMITH_TRACING="false")
        with executor(Path(folder) / "executor.log"):
            found = uvloop.run(run(12, 3) if options.quick else run(50, 30))

    table = Table("tools", "case", "ms", "CPU ms", "beside", "target", box=None)
    for row in found:
        figures = f"{row['ms']:.3f}", f"{row['cpu_ms']:.3f}"
        verdict = {None: "", True: "met", False: "MISSED"}[row["met"]]
        table.add_row(str(row["tools"]), row["case"], *figures, row["beside"], verdict)
    Console(width=120).print(table)
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "rows": found}, indent=2) + "\n")


if __name__ == "__main__":
    main()
