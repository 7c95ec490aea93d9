"""pydantic-ai: a capability that gives an agent the session's tools."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any

from pydantic_ai import ApprovalRequired, CallToolsNode, RunContext, ToolDefinition, ToolDenied
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from toolbus.client import Client
from toolbus.client.requests import encode_arguments
from toolbus.client.run import Refresh
from toolbus.providers import ProposedCall, cut_off, portable_name
from toolbus.providers.schemas import loose
from toolbus.sessions import Session
from toolbus_schemas.catalog import ToolInfo

from .link import NOTE_VERSION, Link, PerCatalog, check_version, distinct_ids, go_on, is_held, new_id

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
        metadata = {**(response.metadata or {}), "toolbus": self._toolset.new_note()}
        return replace(response, parts=parts, metadata=metadata)

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode) and node.model_response.tool_calls:
            decisions = (node.tool_call_results or {}).items()
            denied = [id_ for id_, decision in decisions if isinstance(decision, ToolDenied)]
            await self._toolset.withdraw(self._toolset.take_up(node.model_response), denied)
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


def _definitions(tools: list[ToolInfo]) -> list[ToolDefinition]:
    return [
        ToolDefinition(
            name=portable_name(tool.name),
            description=tool.description,
            toolset_id=_TOOLSET_ID,  # or pydantic-ai copies each definition at every step, to add it
            parameters_json_schema=copy.deepcopy(loose(tool.schema)),
            sequential=tool.effect != "read",  # which orders a write among the agent's own tools too
        )
        for tool in tools
    ]


_DEFINITIONS = PerCatalog(_definitions)
_AS_WRITTEN = _AsWritten()


class _Toolset(AbstractToolset[Any]):
    """Of one agent run."""

    def __init__(self, link: Link) -> None:
        self.link, self.run = link, link.run(new_id())
        self.note: dict[str, Any] | None = None
        self._withdrawn: set[str] = set()

    @property
    def id(self) -> str:
        return _TOOLSET_ID

    def new_note(self) -> dict[str, Any]:
        return {"version": NOTE_VERSION, "run": self.run.id, "step": new_id(), "held": {}}

    def take_up(self, response: ModelResponse) -> dict[str, Any]:
        """Go on with the run of this response, which may have begun in another process."""
        if "toolbus" not in (response.metadata or {}):
            response.metadata = {**(response.metadata or {}), "toolbus": self.new_note()}
        note: dict[str, Any] = (response.metadata or {})["toolbus"]
        check_version(note["version"])
        if note["run"] != self.run.id:
            self.run = self.link.run(note["run"])
        self.note = note
        return note

    async def withdraw(self, note: dict[str, Any], tool_call_ids: Iterable[str]) -> None:
        for held in filter(None, map(note["held"].get, tool_call_ids)):
            if held["call_id"] not in self._withdrawn:
                await go_on(self.run, held["call_id"], rejected=True)
                self._withdrawn.add(held["call_id"])

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            tool.name: ToolsetTool(
                toolset=self, tool_def=tool, max_retries=ctx.max_retries, args_validator=_AS_WRITTEN
            )
            for tool in await _DEFINITIONS.of(self.run)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str:
        response, id_ = _latest_response(ctx.messages), ctx.tool_call_id or ""
        note = self.take_up(response)
        as_written = isinstance(tool_args, _Written) and tool_args.untouched()
        call = ProposedCall(name, getattr(tool_args, "text", None) if as_written else tool_args, id_)
        if response.finish_reason == "length" and getattr(response.parts[-1], "tool_call_id", None) == id_:
            call = cut_off(call)
        arguments = encode_arguments(call.arguments)

        held = note["held"].get(id_)
        if held and held["digest"] == sha256(arguments).hexdigest():
            result = await go_on(self.run, held["call_id"], rejected=False)
        else:
            await self.withdraw(note, [id_])  # with `override_args`, this is another call
            result = await self.run.call(name, arguments, step=note["step"])
        if is_held(result):
            note["held"][id_] = {"call_id": result.call_id, "digest": sha256(arguments).hexdigest()}
            raise ApprovalRequired({"approval_id": result.approval_id})
        if not result.ok:
            raise ToolFailed(result.text)
        return result.text


def _latest_response(messages: Sequence[ModelMessage]) -> ModelResponse:
    return next(message for message in reversed(messages) if isinstance(message, ModelResponse))
