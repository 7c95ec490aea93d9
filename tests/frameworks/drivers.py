"""Each framework's agent behind one interface, on a scripted model.

A script is a list of responses, each a list of (tool, argument text, call id). Then the model says "done".
Every `ask` and `resume` builds a new client and agent, and has only the serialized state to go on from.
"""

import json
import pickle
from collections import defaultdict

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message
from langchain_core.messages import AIMessageChunk, ToolMessage, message_chunk_to_message
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from openai.types.responses import ResponseFunctionToolCall
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from toolbus.frameworks import langgraph as for_langgraph
from toolbus.frameworks import openai_agents as for_openai
from toolbus.frameworks import pydantic_ai as for_pydantic


class Driver:
    """After a step: `paused` has the approval ids, `read` what the model has read, `saved` the state."""

    def __init__(self, shop, streamed=False):
        self.shop, self.streamed, self.sessions = shop, streamed, []
        self.saved, self.paused, self.read, self.offered = None, [], [], []

    async def connect(self):
        self.sessions.append(self.shop.session())
        return await self.shop.new_client(), self.sessions[-1]

    async def ask(self, *script):
        self.script = list(script)
        await self.start()

    def next_calls(self):
        return self.script.pop(0) if self.script else []


class OpenAIAgents(Driver):
    async def agent(self, **more):
        def respond(call):
            self.offered = [tool.name for tool in call.tools]
            self.read = [item["output"] for item in call.input if item.get("type") == "function_call_output"]
            return [
                ResponseFunctionToolCall(type="function_call", name=name, arguments=text, call_id=id_)
                for name, text, id_ in self.next_calls()
            ] or [assistant_message("done")]

        client, session = await self.connect()
        model = ScriptedModel([{"responder": respond}] * 10)
        return for_openai.FleetAgent(name="clerk", model=model, client=client, session=session, **more)

    async def start(self):
        await self.run(await self.agent(), "Go.")

    async def resume(self, yes=True, **more):
        agent = await self.agent()
        state = await agents.RunState.from_string(agent, self.saved)
        for item in state.get_interruptions() if yes is not None else ():
            (state.approve if yes else state.reject)(item, **more)
        await self.run(agent, state)

    async def run(self, agent, given):
        if self.streamed:
            result = agents.Runner.run_streamed(agent, given)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, given)
        state = result.to_state()
        self.paused = [for_openai.approval_id(state, item) for item in state.get_interruptions()]
        self.saved = state.to_string()
        return result


class PydanticAI(Driver):
    def respond(self, messages, info):
        self.offered = [tool.name for tool in info.function_tools]
        self.read = [p.content for m in messages for p in m.parts if p.part_kind == "tool-return"]
        return self.next_calls()

    async def start(self):
        await self.run("Go.")

    async def resume(self, yes=True, **more):
        answers = pydantic_ai.DeferredToolResults(approvals=dict.fromkeys(self.waiting, yes))
        await self.run(None, deferred_tool_results=answers, **more)

    async def run(self, prompt, capabilities=(), **more):
        async def whole(messages, info):
            return ModelResponse(
                [ToolCallPart(*c) for c in self.respond(messages, info)] or [TextPart("done")]
            )

        async def stream(messages, info):
            calls = enumerate(self.respond(messages, info))
            yield {n: DeltaToolCall(name, text, tool_call_id=id_) for n, (name, text, id_) in calls} or "done"

        async def watch(ctx, events):
            async for _ in events:
                pass

        agent = pydantic_ai.Agent(
            FunctionModel(whole, stream_function=stream), output_type=[str, pydantic_ai.DeferredToolRequests]
        )
        result = await agent.run(
            prompt,
            message_history=self.saved and ModelMessagesTypeAdapter.validate_json(self.saved),
            capabilities=[for_pydantic.FleetTools(*await self.connect()), *capabilities],
            event_stream_handler=watch if self.streamed else None,
            **more,
        )
        self.waiting = [call.tool_call_id for call in getattr(result.output, "approvals", ())]
        self.paused = [result.output.metadata[id_]["approval_id"] for id_ in self.waiting]
        self.saved = result.all_messages_json().decode()


def plain(value):
    return {k: plain(v) for k, v in value.items()} if isinstance(value, defaultdict) else value


def fill(target, source):
    for key, value in source.items():
        if isinstance(target, defaultdict) and isinstance(value, dict):
            fill(target[key], value)
        else:
            target[key] = value


class LangGraph(Driver):
    state = MessagesState
    config = {"configurable": {"thread_id": "t"}}  # noqa: RUF012

    def message(self):
        raw = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": text}}
            for name, text, id_ in self.next_calls()
        ]
        # As a stream ends up, with LangChain's repairs in `tool_calls`.
        streamed = AIMessageChunk("" if raw else "done", additional_kwargs={"tool_calls": raw})
        return message_chunk_to_message(streamed)

    async def start(self):
        await self.run({"messages": [("user", "Go.")]})

    async def resume(self, yes=True):
        await self.run(Command(resume=yes))

    async def run(self, given):
        fleet = for_langgraph.FleetTools(*await self.connect())

        async def model(state):
            self.offered = [tool["function"]["name"] for tool in await fleet.definitions()]
            self.read = [m.content for m in state["messages"] if isinstance(m, ToolMessage)]
            return {"messages": [self.message()]}

        saver = InMemorySaver()
        stores = saver.storage, saver.writes, saver.blobs
        for store, content in (
            zip(stores, pickle.loads(self.saved.encode("latin1")), strict=True) if self.saved else ()
        ):
            fill(store, content)
        builder = StateGraph(self.state).add_node("model", model).add_node("tools", fleet.node)
        builder.add_edge(START, "model").add_conditional_edges("model", fleet.route).add_edge(
            "tools", "model"
        )
        graph = builder.compile(checkpointer=saver)
        if self.streamed:
            self.updates = [
                update async for update in graph.astream(given, self.config, stream_mode="updates")
            ]
            pauses = [pause for update in self.updates for pause in update.get("__interrupt__", ())]
        else:
            pauses = (await graph.ainvoke(given, self.config)).get("__interrupt__", ())
        self.paused = [request["approval_id"] for pause in pauses for request in pause.value["approvals"]]
        self.saved = pickle.dumps([plain(store) for store in stores]).decode("latin1")


def calls(*specs):
    """ "book 1" is a call of `book` with n=1, under an id of its own."""
    return [
        (name, json.dumps({"n": int(n)}), f"call_{next(_IDS)}")
        for name, n in (spec.split() for spec in specs)
    ]


_IDS = iter(range(10**9))
