"""The OpenAI Agents SDK: an agent that has the session's tools beside its own.

The SDK pauses only before it invokes a tool, and the fleet says only in a result that approval is needed.
So a round is sent when the SDK asks `needs_approval`, and invoking a tool hands over the result.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import InitVar, dataclass, field
from typing import Any, get_type_hints
from weakref import WeakValueDictionary

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    Model,
    ModelResponse,
    OpenAIResponsesModel,
    RunContextWrapper,
    RunState,
    Tool,
    ToolApprovalItem,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from toolbus import providers
from toolbus.client import Client
from toolbus.client.renewal import Refresh
from toolbus.client.run import Run
from toolbus.results import Refused, Result
from toolbus.sessions import Session
from toolbus_schemas.catalog import ToolInfo

from .link import NOTE_VERSION, Link, PerTool, check_version, go_on, is_held, new_id, too_late
from .openai_models import Tidied, as_object

log = logging.getLogger("toolbus")

_Call = ResponseFunctionToolCall
_Fetch = Callable[[], Awaitable[dict[str, Result]]]

_NOTE = "toolbus.note"  # no tool can have this name


@dataclass
class FleetAgent[C](Agent[C]):
    """An `Agent` that also takes `client=`, `session=` and `refresh=`."""

    client: InitVar[Client | None] = field(default=None, kw_only=True)
    session: InitVar[Session | None] = field(default=None, kw_only=True)
    refresh: InitVar[Refresh | None] = field(default=None, kw_only=True)
    _link: Link = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]

    def __post_init__(self, client: Client | None, session: Session | None, refresh: Refresh | None) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        if client and session:
            self._link = Link(client, session, refresh)
        elif client or session or self._link is None:  # a clone brings its link
            raise TypeError("A FleetAgent needs both client= and session=.")
        if isinstance(self.model, Model) and not isinstance(self.model, OpenAIResponsesModel | Tidied):
            self.model = Tidied(self.model)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("client", "session", "refresh"):
            raise AttributeError(
                f"An agent keeps its {name}. Use agent.clone(client=, session=) for another."
            )
        super().__setattr__(name, value)

    async def get_all_tools(self, run_context: RunContextWrapper[C]) -> list[Tool]:
        """The SDK calls this before each turn, and when it resumes."""
        if not isinstance(self.hooks, _Hooks):
            self.hooks = _Hooks(self.hooks or AgentHooks())
        own = await super().get_all_tools(run_context)
        try:
            return await self._with_fleet_tools(own, run_context)
        except Refused as error:
            log.error("The fleet refused the agent's session: %s", error)  # loading a state hides the cause
            raise

    async def _with_fleet_tools(self, own: list[Tool], run_context: RunContextWrapper[C]) -> list[Tool]:
        tools = await _TOOLS.of(self._link.run())
        # One may have been disabled during the pause, which is for the fleet to say.
        for name in {entry["call"]["name"] for entry in _held(run_context, self).values()} - tools.keys():
            tools[name] = _function_tool(ToolInfo(name, "", {"type": "object", "properties": {}}))
        if shared := tools.keys() & {tool.name for tool in own}:
            raise ValueError(f"The agent and the fleet both have a tool {min(shared)!r}. Remove the agent's.")
        gate = _Gate.of(run_context)
        gate.tools = tools
        await gate.take_up(self)
        return [*own, *tools.values()]


def approval_id(state: RunState[Any, Any], item: ToolApprovalItem) -> str | None:
    """For one of `state.get_interruptions()`, also a sub-agent's. None if the fleet did not ask."""
    owner, item = state._find_nested_approval_state(item) or (state, item)
    context = owner._context
    assert context is not None
    found: str | None = _held(context, item.agent).get(item.call_id or "", {}).get("approval_id")
    return found


class _Round:
    """The results of one response's calls, fetched once, when the first is wanted."""

    def __init__(self, context: RunContextWrapper[Any], calls: list[_Call], fetch: _Fetch) -> None:
        self.call_ids, self.results = {call.call_id for call in calls}, dict[str, Result]()
        # The SDK would pause for these without asking `needs_approval`.
        self.malformed = {call.call_id for call in calls if as_object(call.arguments) != call.arguments}
        self._fetch, self._turn = fetch, asyncio.Lock()
        for call in calls:
            _ROUNDS[id(context._approvals), call.call_id] = self

    async def result(self, call_id: str) -> Result:
        async with self._turn:
            self.results = self.results or await self._fetch()
        return self.results[call_id]


# A tool is invoked with a copy of the run's context, which shares its approvals. A sub-agent has its own.
_ROUNDS: WeakValueDictionary[tuple[int, str], _Round] = WeakValueDictionary()


class _Gate:
    """Stands in for one context's `get_approval_status`, since the SDK invokes whatever is approved in it.

    A yes given to the SDK only makes it ask the fleet, so a call that is still undecided pauses again.
    """

    def __init__(self, context: RunContextWrapper[Any]) -> None:
        self.context = context
        self.tools: dict[str, FunctionTool] = {}
        self._round: _Round | None = None
        self._proposed: tuple[FleetAgent[Any], list[_Call]] | None = None
        self._run_id: str | None = None

    @staticmethod
    def of(context: RunContextWrapper[Any]) -> _Gate:
        gate = vars(context).get("get_approval_status")
        if not (isinstance(gate, _Gate) and gate.context is context):
            gate = vars(context)["get_approval_status"] = _Gate(context)
            vars(context)["_copy_for_run_state"] = gate._copy_context
        return gate

    def _copy_context(self) -> RunContextWrapper[Any]:
        """A state has its own decisions, so its context must not keep this gate."""
        copied = type(self.context)._copy_for_run_state(self.context)
        del vars(copied)["get_approval_status"], vars(copied)["_copy_for_run_state"]
        return copied

    def __call__(self, tool_name: str, call_id: str, **more: Any) -> bool | None:
        round_ = self._opened()
        if round_ is None or call_id not in round_.call_ids:
            return self._status(tool_name, call_id, **more)
        if result := round_.results.get(call_id):
            return None if is_held(result) else True
        # With `existing_pending` the SDK picks the calls to resume. It asks again before it invokes each.
        return True if more.get("existing_pending") or call_id in round_.malformed else None

    def begin(self, agent: FleetAgent[Any], response: ModelResponse) -> None:
        calls = [
            item
            for item in response.output
            if isinstance(item, _Call) and item.name in self.tools and not item.namespace
        ]
        self._proposed = (agent, calls) if calls else None

    def _opened(self) -> _Round | None:
        """As late as can be, since the run's hooks may still reject a call."""
        if self._proposed is None:
            return self._round
        (agent, offered), self._proposed = self._proposed, None
        calls = [call for call in offered if self._decision(agent, call) is not False]
        run, step = self._run(agent), new_id()

        async def fetch() -> dict[str, Result]:
            proposed = providers.read_response(calls).calls
            results = await run.call_all([(call.name, call.arguments) for call in proposed], step=step)
            return self._noted(agent, calls, results)

        self._round = _Round(self.context, calls, fetch)
        return self._round

    async def take_up(self, agent: FleetAgent[Any]) -> None:
        """Withdraw the paused calls that were rejected. Loading a state comes here too: run nothing."""
        self._round = self._proposed = None
        if not (held := _held(self.context, agent)):
            return
        run, due = self._run(agent), []
        for call in (_Call(**entry["call"]) for entry in held.values()):
            if (decision := self._decision(agent, call)) is False:
                withdrawn = await go_on(run, held[call.call_id]["call_id"], rejected=True)
                self._noted(agent, [call], [withdrawn])
                if message := too_late(withdrawn):
                    self.context.reject_tool(_item(agent, call), rejection_message=message)
            elif decision:
                due.append(call)

        async def fetch() -> dict[str, Result]:
            results = [await go_on(run, held[call.call_id]["call_id"], rejected=False) for call in due]
            return self._noted(agent, due, results)

        self._round = _Round(self.context, due, fetch)

    def _status(self, tool_name: str, call_id: str, **more: Any) -> bool | None:
        return type(self.context).get_approval_status(self.context, tool_name, call_id, **more)

    def _decision(self, agent: Agent[Any], call: _Call) -> bool | None:
        """What the app has told the SDK about this call."""
        return self._status(call.name, call.call_id, current_invocation=_item(agent, call))

    def _run(self, agent: FleetAgent[Any]) -> Run:
        self._run_id = self._run_id or _read_note(self.context, "run")
        if self._run_id is None:
            self._run_id = new_id()
            _write_note(self.context, agent, "run", self._run_id)
        return agent._link.run(self._run_id)

    def _noted(self, agent: Agent[Any], calls: list[_Call], results: list[Result]) -> dict[str, Result]:
        by_id = {call.call_id: result for call, result in zip(calls, results, strict=True)}
        before = _held(self.context, agent)
        held = {call_id: entry for call_id, entry in before.items() if call_id not in by_id} | {
            call.call_id: {
                "call": call.to_dict(),
                "call_id": result.call_id,
                "approval_id": result.approval_id,
            }
            for call in calls
            if is_held(result := by_id[call.call_id])
        }
        if held != before:
            _write_note(self.context, agent, f"held.{agent.name}", held)
        return by_id


def _item(agent: Agent[Any], call: _Call) -> ToolApprovalItem:
    return ToolApprovalItem(agent=agent, raw_item=call, tool_name=call.name)


def _held(context: RunContextWrapper[Any], agent: Agent[Any]) -> dict[str, dict[str, Any]]:
    """The agent's calls that wait for approval, by the provider's id."""
    return _read_note(context, f"held.{agent.name}") or {}


def _write_note(context: RunContextWrapper[Any], agent: Agent[Any], key: str, value: Any) -> None:
    """A rejection's message is the one free text that RunState saves and neither app nor model owns."""
    call = {"type": "function_call", "name": _NOTE, "call_id": f"{_NOTE}.{key}", "arguments": "{}"}
    item = ToolApprovalItem(agent=agent, raw_item=call, tool_name=_NOTE)
    context.reject_tool(item, rejection_message=json.dumps({"version": NOTE_VERSION, "value": value}))


def _read_note(context: RunContextWrapper[Any], key: str) -> Any:
    if (text := context.get_rejection_message(_NOTE, f"{_NOTE}.{key}")) is None:
        return None
    note = json.loads(text)
    check_version(note["version"])
    return note["value"]


async def _needs_approval(context: RunContextWrapper[Any], _: dict[str, Any], call_id: str) -> bool:
    return is_held(await _ROUNDS[id(context._approvals), call_id].result(call_id))


async def _invoke(context: ToolContext[Any], _: str) -> str:
    return (await _ROUNDS[id(context._approvals), context.tool_call_id].result(context.tool_call_id)).text


# The SDK reads these at every call, and would compile them from text each time.
_invoke.__annotations__ = get_type_hints(_invoke)


def _function_tool(info: ToolInfo) -> FunctionTool:
    (form,) = providers.definitions("openai-responses", [info])
    tool = FunctionTool(
        form["name"],
        form.get("description", ""),
        form["parameters"],
        _invoke,
        strict_json_schema=False,  # or the SDK would rewrite a schema that is strict already
        needs_approval=_needs_approval,
    )
    tool.strict_json_schema = form["strict"]
    return tool


_TOOLS = PerTool(_function_tool)


class _Hooks(AgentHooks[Any]):
    """The agent's own hooks, and a look at each whole response."""

    def __init__(self, own: AgentHooks[Any]) -> None:
        self._own = own
        for name in dir(AgentHooks):
            if name.startswith("on_") and name != "on_llm_end":
                setattr(self, name, getattr(own, name))

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Any, response: ModelResponse) -> None:
        await self._own.on_llm_end(context, agent, response)
        _Gate.of(context).begin(agent, response)
