"""LangGraph: a node that takes the place of `ToolNode`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from operator import itemgetter
from typing import Any, Literal, TypedDict, cast

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.utils.json import parse_partial_json
from langgraph.config import get_config
from langgraph.func import task
from langgraph.types import interrupt

from toolbus.client import Client
from toolbus.client.renewal import Refresh
from toolbus.client.run import Run, not_sent
from toolbus.providers import ProposedCall, all_as_stopped
from toolbus.results import Result
from toolbus.sessions import Session

from .link import NOTE_VERSION, Link, check_version, digest_of, go_on, is_held

_STOP_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_RESUMING, _CHECKPOINTER, _TASK_RESULT = "__pregel_resuming", "__pregel_checkpointer", "__return__"
_REPEATED = re.compile(r"^(.{1,40}?)\1+$")  # LangChain joins what several chunks say

Decision = bool | dict[str, bool]


class _Answer(TypedDict):
    """A result as the checkpoint keeps it."""

    version: int
    asked: dict[str, Any]  # the call's tool and tool_call_id
    digest: str
    text: str
    ok: bool
    held: bool
    facts: dict[str, Any]


class _Kept(TypedDict):
    """What a task of the node gives."""

    toolbus_step: str
    pauses: int  # before it
    answers: list[_Answer]


class FleetTools:
    """One session's tools. Bind `definitions()` to the model, and add `node` to the graph."""

    def __init__(
        self,
        client: Client,
        session: Session,
        *,
        refresh: Refresh | None = None,
        messages_key: str = "messages",
    ) -> None:
        self._link, self._key = Link(client, session, refresh), messages_key

    async def definitions(self, format: str = "openai") -> list[dict[str, Any]]:
        """For `model.bind_tools`."""
        return await self._link.run().tools(format)

    def route(self, state: Any) -> Literal["tools", "__end__"]:
        """As `tools_condition`, which overlooks calls whose arguments LangChain could not parse."""
        last = self._messages(state)[-1]
        has_calls = isinstance(last, AIMessage) and (last.tool_calls or last.invalid_tool_calls)
        return "tools" if has_calls else "__end__"

    async def node(self, state: Any) -> dict[str, list[ToolMessage]]:
        """Answers the latest response's calls, and interrupts for as long as any waits for approval."""
        messages = self._messages(state)
        request, at = _locate(messages)
        run, step = self._link.run(_name(messages, request)), _name(messages, at)
        response = messages[at]
        assert isinstance(response, AIMessage)
        calls = _calls(response)

        kept = await _first_answers(run, step, calls)
        while requests := _requests(kept["answers"]):
            # A no under any other key must be an error, and not pass for a yes.
            known: Any = Literal[tuple(request["approval_id"] for request in requests)]
            schema: Any = bool | dict[known, bool]
            decision = interrupt({"approvals": requests}, response_schema=schema)
            kept = await _after_pause(run, step, calls, kept, decision)
        return {self._key: list(map(_message, calls, kept["answers"], strict=True))}

    def _messages(self, state: Any) -> Sequence[BaseMessage]:
        messages: list[BaseMessage] = (
            state[self._key] if isinstance(state, Mapping) else getattr(state, self._key)
        )
        return messages


async def _first_answers(run: Run, step: str, calls: list[ProposedCall]) -> _Kept:
    """A resumed node starts over, perhaps after the ledger has forgotten the step. A task's result is kept.

    A task also costs time and shows in the stream of updates, so there is one only around a pause.
    """

    async def fetch() -> _Kept:
        results = await run.call_all([(call.name, call.arguments) for call in calls], step=step)
        return _Kept(toolbus_step=step, pauses=0, answers=list(map(_answer, calls, results, strict=True)))

    settings = get_config()["configurable"]
    fresh = None if settings.get(_RESUMING) else await fetch()
    if fresh and not _requests(fresh["answers"]):
        return fresh

    @task
    async def toolbus_round() -> _Kept:
        return fresh or await _paused_before_an_update(settings, step) or await fetch()

    return cast(_Kept, await toolbus_round())


async def _paused_before_an_update(settings: dict[str, Any], step: str) -> _Kept | None:
    """`update_state` makes a new checkpoint, and leaves the tasks' results behind with the old one."""
    if not (saver := settings.get(_CHECKPOINTER)):
        return None
    graph = settings["checkpoint_ns"].rpartition("|")[0]
    at = {"checkpoint_ns": graph, "checkpoint_id": settings["checkpoint_map"][graph]}
    saved = await saver.aget_tuple({"configurable": {"thread_id": settings["thread_id"], **at}})
    while saved and saved.metadata.get("source") != "loop" and saved.parent_config:
        saved = await saver.aget_tuple(saved.parent_config)
        results = (
            [value for _, channel, value in saved.pending_writes if channel == _TASK_RESULT] if saved else []
        )
        if ours := [r for r in results if isinstance(r, dict) and r.get("toolbus_step") == step]:
            latest = cast(_Kept, max(ours, key=itemgetter("pauses")))
            return latest if _requests(latest["answers"]) else None
    return None


async def _after_pause(
    run: Run, step: str, calls: list[ProposedCall], kept: _Kept, decision: Decision
) -> _Kept:
    """The calls may have been edited meanwhile. One that has changed is another call."""

    async def settled(call: ProposedCall, answer: _Answer | None) -> _Answer:
        if answer is None and decision is False:
            return _answer(call, Result("", not_sent()))
        if answer is None:
            return _answer(call, await run.call(call.name, call.arguments, step=step))
        if not answer["held"]:
            return answer
        facts = answer["facts"]
        wanted = decision.get(facts["approval_id"], True) if isinstance(decision, dict) else decision
        return _answer(call, await go_on(run, facts["call_id"], rejected=not wanted))

    failures: list[Exception] = []

    @task
    async def toolbus_resume() -> _Kept:
        matched, left = _match(calls, kept["answers"])
        answers: list[_Answer] = []
        try:
            for dropped in left:
                if dropped["held"]:
                    await go_on(run, dropped["facts"]["call_id"], rejected=True)
            for call, answer in zip(calls, matched, strict=True):
                answers.append(await settled(call, answer))
        except Exception as error:
            # Only a task that ends uses up its decision. Otherwise the next resume would get this one again.
            failures.append(error)
            edited = [new for new, old in zip(answers, matched, strict=False) if old is None]
            answers = kept["answers"] + edited
        return _Kept(toolbus_step=step, pauses=kept["pauses"] + 1, answers=answers)

    after = cast(_Kept, await toolbus_resume())
    if failures:
        raise failures[0]
    return after


def _match(calls: list[ProposedCall], answers: list[_Answer]) -> tuple[list[_Answer | None], list[_Answer]]:
    """Each call's answer, unless the call is new or edited, and the answers whose call is gone."""
    left, matched = list(answers), []
    for call in calls:
        digest = digest_of(call.name, call.arguments)
        same = [answer for answer in left if answer["digest"] == digest]
        same.sort(key=lambda answer: answer["asked"]["tool_call_id"] != call.provider_id)
        matched.append(left.pop(left.index(same[0])) if same else None)
    return matched, left


def _locate(messages: Sequence[BaseMessage]) -> tuple[int, int]:
    """The positions of the message that names the run, and of the latest response."""
    responses = []
    for at in reversed(range(len(messages))):
        if isinstance(messages[at], AIMessage):
            responses.append(at)
        elif responses and convert_to_messages([messages[at]])[0].type == "human":
            return at if getattr(messages[at], "id", None) else responses[-1], responses[0]
    if not responses:
        raise ValueError("The tool node needs a model's response, and the state holds no AIMessage.")
    return responses[-1], responses[0]


def _name(messages: Sequence[BaseMessage], at: int) -> str:
    """The same whenever this state is loaded, and different for each message, even under a reused id."""
    id_ = messages[at].id
    if not id_:
        raise ValueError("This AIMessage has no id. Give it one, or keep messages with `add_messages`.")
    namesakes = sum(getattr(message, "id", None) == id_ for message in messages[:at])
    return sha256(f"{namesakes}:{id_}".encode()).hexdigest()[:24]


def _calls(response: AIMessage) -> list[ProposedCall]:
    written = dict(_written(response))
    calls = [
        ProposedCall(call["name"], _unrepaired(call["args"], written.get(call["id"])), call["id"])
        for call in response.tool_calls
    ]
    for said in filter(None, map(response.response_metadata.get, _STOP_FIELDS)):
        stop_reason = _REPEATED.sub(r"\1", said) if isinstance(said, str) else said
        calls = all_as_stopped(calls, stop_reason)
    calls += [ProposedCall(bad["name"] or "", bad["args"], bad["id"]) for bad in response.invalid_tool_calls]
    return calls


def _written(response: AIMessage) -> Iterator[tuple[str | None, str | None]]:
    """Call ids and argument texts, from the places where LangChain's models leave the originals."""
    for call in response.additional_kwargs.get("tool_calls") or ():
        yield call.get("id"), (call.get("function") or {}).get("arguments")
    for chunk in getattr(response, "tool_call_chunks", ()):
        yield chunk["id"], chunk["args"]
    for block in response.content if isinstance(response.content, list) else ():
        if isinstance(block, dict) and (text := block.get("arguments") or block.get("partial_json")):
            yield block.get("call_id") or block.get("id"), text


def _unrepaired(parsed: dict[str, Any], text: str | None) -> dict[str, Any] | str:
    """LangChain completes cut-off JSON and drops duplicate keys. The text stands unless a node has edited."""
    with suppress(ValueError, RecursionError):
        if isinstance(text, str) and parse_partial_json(text) == parsed:
            return text
    return parsed


def _answer(call: ProposedCall, result: Result) -> _Answer:
    facts = {
        "call_id": result.call_id,
        "code": result.code.value,
        "effect": result.effect,
        "approval_id": result.approval_id,
    }
    return _Answer(
        version=NOTE_VERSION,
        asked={"tool": call.name, "tool_call_id": call.provider_id},
        digest=digest_of(call.name, call.arguments),
        text=result.text,
        ok=result.ok,
        held=is_held(result),
        facts=facts,
    )


def _requests(answers: list[_Answer]) -> list[dict[str, Any]]:
    for answer in answers:
        check_version(answer["version"])
    held = (answer for answer in answers if answer["held"])
    return [answer["asked"] | {"approval_id": answer["facts"]["approval_id"]} for answer in held]


def _message(call: ProposedCall, answer: _Answer) -> ToolMessage:
    return ToolMessage(
        answer["text"],
        name=call.name,
        tool_call_id=call.provider_id or "",
        status="success" if answer["ok"] else "error",
        artifact=answer["facts"],
    )
