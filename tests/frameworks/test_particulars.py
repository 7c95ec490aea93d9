"""What each framework can do that the others cannot."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, RetryPolicy
from pydantic import ValidationError
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from tests.executor.shop import Shop as Scripted
from tests.frameworks.drivers import LangGraph, OpenAIAgents, PydanticAI, calls
from toolbus.frameworks import langgraph as for_langgraph
from toolbus.frameworks.link import PerTool
from toolbus.frameworks.openai_agents import FleetAgent, approval_id
from toolbus.frameworks.pydantic_ai import FleetTools
from toolbus.providers import portable_name

PING = portable_name("shop.ping")


async def test_openai_always_approve_approves_nothing(shop):
    agent = OpenAIAgents(shop)
    await agent.ask(calls("refund 1"), calls("refund 2"))
    await shop.decide()
    await agent.resume(always_approve=True)
    assert (agent.paused, shop.done) == ([request.id for request in await shop.desk.list()], ["refund 1"])
    assert len(agent.paused) == 1


async def test_openai_always_reject_keeps_later_calls_from_the_fleet(shop):
    agent = OpenAIAgents(shop)
    await agent.ask(calls("refund 1"), calls("look 2", "refund 3"))
    await agent.resume(False, always_reject=True)
    assert (agent.paused, await shop.desk.list(), shop.done) == ([], [], ["look 2"])


@pytest.mark.parametrize(("text", "done"), [('{"n":2}', ["book 2"]), ("", ["book 0"]), ("{", [])])
async def test_openai_a_call_that_a_hook_rejects_is_not_sent(shop, text, done):
    class Veto(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            await asyncio.sleep(0.01)
            if (call := response.output[0]).type == "function_call":
                context.reject_tool(agents.ToolApprovalItem(agent=agent, raw_item=call))

    driver = OpenAIAgents(shop)
    driver.script = [[*calls("book 1"), ("book", text, "b")]]
    await agents.Runner.run(await driver.agent(), "Go.", hooks=Veto())
    assert (shop.done, len(driver.read)) == (done, 2)


async def test_openai_loading_a_state_runs_nothing(shop):
    agent = OpenAIAgents(shop)
    await agent.ask(calls("refund 1"))
    await agent.resume()
    await shop.decide()
    await agents.RunState.from_string(await agent.agent(), agent.saved)
    await agent.resume(False)
    assert (agent.paused, shop.done) == ([], [])


async def test_openai_resumes_in_memory_with_own_tools_hooks_and_a_handoff(shop):
    seen = []

    class Watch(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            seen.append(result)

        async def on_llm_end(self, context, agent, response):
            seen.append("response")

    @agents.function_tool
    def clock() -> str:
        return "noon"

    model = ScriptedModel(
        [
            [function_call("book", {"n": 1}, call_id="a"), function_call("clock", {}, call_id="b")],
            [function_call("transfer_to_cashier", {}, call_id="c")],
            [function_call("refund", {"n": 2}, call_id="d")],
            [assistant_message("done")],
        ]
    )
    cashier = FleetAgent(name="cashier", model=model, client=await shop.new_client(), session=shop.session())
    clerk = cashier.clone(name="clerk", tools=[clock], handoffs=[cashier], hooks=Watch())
    result = await agents.Runner.run(clerk, "Go.")
    for _ in range(2):
        state = result.to_state()
        state.approve(*result.interruptions)
        result = await agents.Runner.run(clerk, state)
        await shop.decide()
    assert (result.final_output, shop.done) == ("done", ["book 1", "refund 2"])
    assert sorted(seen) == ["book 1", "noon", "response", "response"]
    assert len({run for run, _ in shop.sent}) == 1


async def test_openai_one_agent_serves_runs_at_once_under_the_same_call_id(shop):
    def respond(call):
        if len(call.input) == 1:
            return [function_call("look", {"n": int(call.input[0]["content"])}, call_id="same")]
        return [assistant_message(call.input[-1]["output"])]

    model = ScriptedModel([{"responder": respond}] * 8)
    agent = FleetAgent(name="clerk", model=model, client=await shop.new_client(), session=shop.session())
    results = await asyncio.gather(*(agents.Runner.run(agent, str(n)) for n in range(4)))
    assert [result.final_output for result in results] == [f"look {n}" for n in range(4)]
    assert len({run for run, _ in shop.sent}) == 4


async def sub_agents(shop, *wanted):
    """A parent that asks one sub-agent for each (tool, n) at once. All their calls have the same id."""

    def echo(call):
        return [assistant_message(" & ".join(item["output"] for item in call.input if "output" in item))]

    tools = []
    for name, n in wanted:
        model = ScriptedModel([[function_call(name, {"n": n}, call_id="same")], {"responder": echo}])
        sub = FleetAgent(name=f"sub{n}", model=model, client=await shop.new_client(), session=shop.session())
        tools.append(sub.as_tool(sub.name, "Helps."))
    asks = [function_call(tool.name, {"input": "Go."}, call_id=tool.name) for tool in tools]
    return agents.Agent(name="parent", model=ScriptedModel([asks, {"responder": echo}]), tools=tools)


async def test_openai_sub_agents_each_get_their_own_result(shop):
    result = await agents.Runner.run(await sub_agents(shop, ("look", 1), ("look", 2)), "Go.")
    assert result.final_output == "look 1 & look 2"


async def test_openai_a_sub_agents_pause_names_its_request(shop):
    parent = await sub_agents(shop, ("book", 1), ("refund", 2))
    state = (await agents.Runner.run(parent, "Go.")).to_state()
    [item], [request] = state.get_interruptions(), await shop.desk.list()
    assert approval_id(state, item) == request.id
    await shop.decide()
    state.approve(item)
    assert (await agents.Runner.run(parent, state)).final_output == "book 1 & refund 2"


@pytest.mark.parametrize("framework", [OpenAIAgents, PydanticAI])
async def test_rejecting_a_call_that_has_run_tells_its_outcome(shop, framework):
    agent = framework(shop)
    await agent.ask(calls("refund 1"))
    saved, waiting = agent.saved, getattr(agent, "waiting", None)
    await shop.decide()
    await agent.resume()
    agent.saved, agent.waiting = saved, waiting
    await agent.resume(False)
    assert agent.read == ["It was too late to reject this call.\nrefund 1"]


async def test_pydantic_a_store_may_write_the_arguments_anew(shop):
    agent = PydanticAI(shop)
    await agent.ask([("refund", '{ "n" : 1.0 }', "a")])
    await shop.decide()
    agent.saved = agent.saved.replace(r'"{ \"n\" : 1.0 }"', '{"n":1}')
    assert '"args":{"n":1}' in agent.saved
    await agent.resume()
    assert shop.done == ["refund 1"]


async def test_pydantic_run_stream_sends_the_calls_of_its_last_response(shop):
    def local() -> str:
        return "local"

    async def stream(messages, info):
        named = enumerate(["book", "refund", "local"])
        parts = {n: DeltaToolCall(name, "{}", tool_call_id=name) for n, name in named}
        yield parts if len(messages) == 1 else "done"

    agent = pydantic_ai.Agent(
        FunctionModel(stream_function=stream),
        tools=[pydantic_ai.Tool(local, requires_approval=True)],
        output_type=[str, pydantic_ai.DeferredToolRequests],
        capabilities=[FleetTools(await shop.new_client(), shop.session())],
    )
    async with agent.run_stream("Go.") as paused:
        requests = await paused.get_output()
    assert (shop.done, len(await shop.desk.list())) == (["book 0"], 1)

    history = pydantic_ai.ModelMessagesTypeAdapter.validate_json(paused.all_messages_json())
    answers = requests.build_results(approvals={"refund": False, "local": True})
    async with agent.run_stream(message_history=history, deferred_tool_results=answers) as resumed:
        await resumed.get_output()
    assert (shop.done, await shop.desk.list()) == (["book 0"], [])


@pytest.mark.parametrize("by_update_state", [False, True])
@pytest.mark.parametrize(("yes", "edited"), [(True, [5]), (False, [5]), (True, []), (False, [1])])
async def test_langgraph_a_call_that_is_edited_in_the_pause_is_another_call(
    shop, yes, edited, by_update_state
):
    def response(amounts):
        named = [("book", 1), *(("refund", n) for n in amounts)]
        return AIMessage("", id="r", tool_calls=[{"name": t, "args": {"n": n}, "id": t} for t, n in named])

    fleet = for_langgraph.FleetTools(await shop.new_client(), shop.session())
    builder = StateGraph(MessagesState).add_node("tools", fleet.node).add_edge(START, "tools")
    graph = builder.compile(InMemorySaver())
    await graph.ainvoke({"messages": [response([1])]}, LangGraph.config)
    await shop.decide()
    update = {"messages": [response(edited)]}
    for _ in range(2 * by_update_state):
        await graph.aupdate_state(LangGraph.config, update, as_node=START)
    await graph.ainvoke(Command(resume=yes, update=None if by_update_state else update), LangGraph.config)

    assert shop.done == ["book 1"]
    assert [request.arguments["n"] for request in await shop.desk.list()] == (edited if yes else [])
    if yes and edited:
        await shop.decide()
        await graph.ainvoke(Command(resume=True), LangGraph.config)
        assert shop.done == ["book 1", "refund 5"]


async def test_openai_mistakes_are_named(shop):
    @agents.function_tool
    def book() -> str:
        return "local"

    with pytest.raises(TypeError, match="client= and session="):
        FleetAgent(name="clerk")
    with pytest.raises(AttributeError, match="clone"):
        (await OpenAIAgents(shop).agent()).session = shop.session()
    with pytest.raises(ValueError, match="both have a tool 'book'"):
        await agents.Runner.run(await OpenAIAgents(shop).agent(tools=[book]), "Go.")


async def test_pydantic_other_arguments_need_an_approval_of_their_own(shop):
    agent = PydanticAI(shop)
    await agent.ask(calls("refund 1"))
    await shop.decide()
    await agent.resume(pydantic_ai.ToolApproved(override_args={"n": 9}))
    assert (agent.paused, shop.done) == ([request.id for request in await shop.desk.list()], [])
    await shop.decide()
    await agent.resume(pydantic_ai.ToolApproved(override_args={"n": 9}))
    assert shop.done == ["refund 9"]


async def test_pydantic_a_handler_that_denies_withdraws_the_request(shop):
    async def deny(ctx, requests):
        return requests.build_results(approvals={call.tool_call_id: False for call in requests.approvals})

    agent = PydanticAI(shop)
    agent.script = [calls("refund 1")]
    await agent.run("Go.", [HandleDeferredToolCalls(handler=deny)])
    assert (agent.paused, await shop.desk.list(), len(shop.sent)) == ([], [], 1)


async def test_pydantic_a_run_that_is_continued_repeats_no_write_and_a_new_prompt_does(shop):
    agent = PydanticAI(shop)
    agent.script = [calls("book 1"), calls("book 1")]
    with pydantic_ai.capture_run_messages() as history, pytest.raises(pydantic_ai.UsageLimitExceeded):
        await agent.run("Go.", usage_limits=pydantic_ai.UsageLimits(request_limit=1))
    agent.saved = pydantic_ai.ModelMessagesTypeAdapter.dump_json(history).decode()
    await agent.run(None)
    assert shop.done == ["book 1"]
    await agent.ask(calls("book 1"))
    assert shop.done == ["book 1"] * 2


async def test_pydantic_a_call_that_ran_out_of_tokens_before_its_arguments_does_not_run(shop):
    def respond(messages, info):
        part = pydantic_ai.ToolCallPart("book", "") if len(messages) == 1 else pydantic_ai.TextPart("done")
        return pydantic_ai.ModelResponse([part], finish_reason="length" if len(messages) == 1 else "stop")

    fleet = FleetTools(await shop.new_client(), shop.session())
    result = await pydantic_ai.Agent(FunctionModel(respond), capabilities=[fleet]).run("Go.")
    assert shop.done == [] and "INVALID_ARGS" in result.all_messages()[2].parts[0].content


async def test_pydantic_hooks_may_delay_and_edit_a_call(shop):
    async def edit(ctx, *, call, tool_def, args):
        if call.tool_name == "look":
            await asyncio.sleep(0.05)
            args["n"] += 10
        return args

    agent = PydanticAI(shop)
    agent.script = [calls("look 1", "book 2")]
    await agent.run("Go.", [Hooks(before_tool_execute=edit)])
    assert shop.done == ["look 11", "book 2"]


async def test_langgraph_rejects_one_request_of_two(shop):
    agent = LangGraph(shop)
    await agent.ask(calls("refund 1", "refund 2"))
    await shop.decide()
    for wrong in ("reject", {"approved": False}):
        with pytest.raises(ValidationError):
            await agent.resume(wrong)
    await agent.resume({agent.paused[0]: False})
    assert shop.done == ["refund 2"]
    assert agent.read[0].startswith("Error CANCELLED")


async def test_langgraph_streams_only_the_graphs_own_updates(shop):
    agent = LangGraph(shop, streamed=True)
    await agent.ask(calls("book 1"))
    assert [name for update in agent.updates for name in update] == ["model", "tools", "model"]


async def test_langgraph_a_response_given_again_repeats_no_write(shop):
    """As after a crash before the checkpoint, or on a second replica."""
    ping = {"name": PING, "args": {"n": 1}, "id": None}
    for _ in range(2):
        fleet = for_langgraph.FleetTools(await shop.new_client(), shop.session())
        graph = StateGraph(MessagesState).add_node("tools", fleet.node).add_edge(START, "tools").compile()
        state = await graph.ainvoke({"messages": [AIMessage("", id="r1", tool_calls=[ping, ping])]})
        assert [message.content for message in state["messages"][1:]] == shop.done == ["shop.ping 1"] * 2


async def test_langgraph_a_shared_graph_takes_the_tools_from_its_context_and_may_retry(shop):
    @dataclass
    class Context:
        fleet: for_langgraph.FleetTools

    attempts = []

    async def tools(state: MessagesState, runtime: Runtime[Context]):
        attempts.append(await runtime.context.fleet.node(state))
        if len(attempts) == 1:
            raise ConnectionError
        return attempts[-1]

    builder = StateGraph(MessagesState, context_schema=Context).add_edge(START, "tools")
    graph = builder.add_node(tools, retry_policy=RetryPolicy(initial_interval=0, jitter=False)).compile()
    response = AIMessage("", tool_calls=[{"name": PING, "args": {}, "id": "a"}])
    fleet = for_langgraph.FleetTools(await shop.new_client(), shop.session())
    state = await graph.ainvoke({"messages": [response]}, context=Context(fleet))
    assert (len(attempts), shop.done) == (2, ["shop.ping 0"])
    assert state["messages"][-1].artifact["effect"] == "applied"


async def test_langgraph_steps_differ_under_one_message_id(shop):
    class Appended(TypedDict):
        messages: Annotated[list, operator.add]

    class Forgetful(LangGraph):
        state = Appended

        def message(self):
            return super().message().model_copy(update={"id": "chatcmpl-0"})

    await Forgetful(shop).ask(calls(f"{PING} 1"), calls(f"{PING} 1"))
    assert shop.done == ["shop.ping 1"] * 2


@pytest.mark.parametrize(
    "stop", [{"finish_reason": "length"}, {"finish_reason": "lengthlength"}, {"done_reason": "length"}]
)
async def test_langgraph_an_edit_stands_and_a_completed_call_does_not(shop, stop):
    class Edited(LangGraph):
        def message(self):
            message = super().message()
            if message.tool_calls:
                message.tool_calls[0]["args"] = {"n": 7}
                del message.additional_kwargs["tool_calls"][1]
                message.response_metadata |= stop
            return message

    agent = Edited(shop)
    await agent.ask([("book", '{"n": 1}', "a"), ("book", '{"n": 20', "b")])
    assert shop.done == ["book 7"]
    assert agent.read[1].startswith("Error INVALID_ARGS")


async def test_an_adapter_refuses_two_tools_that_would_share_a_name(harness):
    tools = Scripted().add("a.b", "read").add(portable_name("a.b"), "read").tools
    with pytest.raises(ValueError, match=r"'a\.b' and .* would share a name"):
        await PerTool(str).of((await harness(tools)).run())
