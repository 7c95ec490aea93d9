"""pydantic-ai: a capability that gives an agent the session's tools."""

import copy
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import ApprovalRequired, CallToolsNode, RunContext, ToolDefinition, ToolDenied
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from toolbus.client import Client
from toolbus.client.encoding import encode_arguments
from toolbus.client.renewal import Refresh
from toolbus.providers import ProposedCall, as_stopped, portable_name
from toolbus.providers.schemas import loose
from toolbus.sessions import Session
from toolbus_schemas.catalog import ToolInfo

from .link import (
    NOTE_VERSION,
    Link,
    PerTool,
    check_version,
    digest_of,
    distinct_ids,
    go_on,
    is_held,
    new_id,
    too_late,
)

_TOOLSET_ID = "toolbus"


class FleetTools(AbstractCapability[Any]):
    """Pass it in `capabilities=`, to the agent or to one run.

    Each response gets a note in its `metadata`: the run id, the step, and the calls that wait for approval.
    """

    def __init__(self, client: Client, session: Session, *, refresh: Refresh | None = None) -> None:
        self._toolset = _Toolset(Link(client, session, refresh))

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # it holds a session, so it has no place in an agent's spec

    async def for_run(self, ctx: RunContext[Any]) -> FleetTools:
        own = copy.copy(self)
        own._toolset = _Toolset(self._toolset.link)
        return own

    def get_toolset(self) -> AbstractToolset[Any]:
        return self._toolset

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        ids = [call.tool_call_id for call in response.tool_calls]
        if not ids:
            return response
        # pydantic-ai refuses an id that is used twice in a response.
        distinct = iter(distinct_ids(ids, set()))
        parts = [
            replace(part, tool_call_id=next(distinct)) if isinstance(part, ToolCallPart) else part
            for part in response.parts
        ]
        if self._toolset.note is None and (unfinished := _unfinished_response(request_context.messages)):
            self._toolset.take_up(*unfinished)
        metadata = {**(response.metadata or {}), "toolbus": self._toolset.new_note()}
        self._toolset.unrecorded = replace(response, parts=parts, metadata=metadata)
        return self._toolset.unrecorded

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode) and node.model_response.tool_calls:
            self._toolset.unrecorded = None
            decisions = node.tool_call_results or {}
            denied = [id_ for id_, decision in decisions.items() if isinstance(decision, ToolDenied)]
            note = self._toolset.take_up(node.model_response, ctx.messages)
            for id_, message in (await self._toolset.withdraw(note, denied)).items():
                decisions[id_] = ToolDenied(message)
        return node

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        # A handler of deferred calls denies without a pause, and so without a new node.
        parts = ctx.messages[-1].parts if ctx.messages else ()
        denied = [p.tool_call_id for p in parts if isinstance(p, ToolReturnPart) and p.outcome == "denied"]
        if denied and self._toolset.note:
            await self._toolset.withdraw(self._toolset.note, denied)
        return request_context


class _Written(dict[str, Any]):
    """Arguments as hooks expect them, with the text that the model wrote."""

    def __init__(self, text: str) -> None:
        self.text = text
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), dict):
                self.update(value)
        self._parsed = encode_arguments(self)

    def untouched(self) -> bool:
        return encode_arguments(self) == self._parsed


class _AsWritten:
    """In place of a validator: the executor judges arguments, and audits what it refuses."""

    def validate_json(self, input: Any, **_: Any) -> _Written:
        return _Written(input)

    def validate_python(self, input: Any, **_: Any) -> Any:
        return input


def _definition(tool: ToolInfo) -> ToolDefinition:
    return ToolDefinition(
        name=portable_name(tool.name),
        description=tool.description,
        toolset_id=_TOOLSET_ID,  # or pydantic-ai copies each definition at every step, to add it
        parameters_json_schema=copy.deepcopy(loose(tool.schema)),
        sequential=tool.effect != "read",  # which orders a write among the agent's own tools too
    )


_DEFINITIONS = PerTool(_definition)
_AS_WRITTEN = _AsWritten()


class _Toolset(AbstractToolset[Any]):
    """Of one agent run."""

    def __init__(self, link: Link) -> None:
        self.link, self.run = link, link.run(new_id())
        self.note: dict[str, Any] | None = None
        # The newest response, until it is in the history. `run_stream` calls a last response's tools before.
        self.unrecorded: ModelResponse | None = None
        self._withdrawn: set[str] = set()

    @property
    def id(self) -> str:
        return _TOOLSET_ID

    def new_note(self) -> dict[str, Any]:
        return {"version": NOTE_VERSION, "run": self.run.id, "step": new_id(), "held": {}}

    def take_up(self, response: ModelResponse, history: Sequence[ModelMessage]) -> dict[str, Any]:
        """Go on with the run of this response, which may have begun in another process."""
        if "toolbus" not in (response.metadata or {}):
            kept = _note_of_request(history) or self.new_note()
            response.metadata = {**(response.metadata or {}), "toolbus": kept}
        note: dict[str, Any] = (response.metadata or {})["toolbus"]
        check_version(note["version"])
        if note["run"] != self.run.id:
            self.run = self.link.run(note["run"])
        self.note = note
        return note

    async def withdraw(self, note: dict[str, Any], tool_call_ids: Iterable[str]) -> dict[str, str]:
        """Gives a message for each call that may have run already."""
        late = {}
        for id_ in tool_call_ids:
            if (held := note["held"].get(id_)) and held["call_id"] not in self._withdrawn:
                if message := too_late(await go_on(self.run, held["call_id"], rejected=True)):
                    late[id_] = message
                self._withdrawn.add(held["call_id"])
        return late

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            name: ToolsetTool(
                toolset=self, tool_def=tool, max_retries=ctx.max_retries, args_validator=_AS_WRITTEN
            )
            for name, tool in (await _DEFINITIONS.of(self.run)).items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str:
        response, id_ = self.unrecorded or _latest_response(ctx.messages), ctx.tool_call_id or ""
        note = self.take_up(response, ctx.messages)
        if self.unrecorded:  # it will be recorded without its metadata
            ctx.messages[-1].metadata = {**(ctx.messages[-1].metadata or {}), "toolbus": note}
        as_written = isinstance(tool_args, _Written) and tool_args.untouched()
        call = ProposedCall(name, getattr(tool_args, "text", None) if as_written else tool_args, id_)
        last = response.parts[-1]
        is_last = getattr(last, "tool_call_id", None) == id_
        if is_last and as_written and not getattr(last, "args", None):
            call = replace(call, arguments="")  # pydantic-ai has made "{}" of it
        arguments = encode_arguments(as_stopped(call, response.finish_reason, is_last).arguments)

        held = note["held"].get(id_)
        if held and held["digest"] == digest_of(name, arguments):
            result = await go_on(self.run, held["call_id"], rejected=False)
        else:
            await self.withdraw(note, [id_])  # with `override_args`, this is another call
            result = await self.run.call(name, arguments, step=note["step"])
        if is_held(result):
            note["held"][id_] = {"call_id": result.call_id, "digest": digest_of(name, arguments)}
            raise ApprovalRequired({"approval_id": result.approval_id})
        if not result.ok:
            raise ToolFailed(result.text)
        return result.text


def _latest_response(messages: Sequence[ModelMessage]) -> ModelResponse:
    return next(message for message in reversed(messages) if isinstance(message, ModelResponse))


def _unfinished_response(
    history: Sequence[ModelMessage],
) -> tuple[ModelResponse, Sequence[ModelMessage]] | None:
    """The latest response and the history up to it, if a broken-off run goes on with no new prompt."""
    for at in reversed(range(len(history))):
        if isinstance(message := history[at], ModelResponse):
            return (message, history[: at + 1]) if message.tool_calls else None
        if any(isinstance(part, UserPromptPart) for part in message.parts):
            return None
    return None


def _note_of_request(messages: Sequence[ModelMessage]) -> Any:
    """The note on the request that the latest response answers."""
    pairs = zip(reversed(messages[:-1]), reversed(messages), strict=False)
    request = next((before for before, message in pairs if isinstance(message, ModelResponse)), None)
    return (request.metadata or {}).get("toolbus") if isinstance(request, ModelRequest) else None
