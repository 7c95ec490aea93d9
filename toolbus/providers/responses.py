"""Find the calls in a provider's response, and word their results as that provider's messages."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

Message = dict[str, Any]

# Stop reasons, as providers and frameworks word them. After these, the last call may be unfinished.
_CUT_SHORT = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "MAX_TOKENS",
    "model_context_window_exceeded",
    "incomplete",
    "server_timeout",
)
# After these, the provider does not stand behind any call of the response.
_WITHDRAWN = (
    *("content_filter", "error", "failed", "cancelled", "refusal", "schema_enforcement_failed"),
    *("content_filtered", "guardrail_intervened", "malformed_model_output", "malformed_tool_use"),
    *("SAFETY", "RECITATION", "LANGUAGE", "OTHER", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"),
    *("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "TOO_MANY_TOOL_CALLS"),
)
# A list of messages, Gemini parts or Chat tool calls must not pass for blocks that hold no call.
_NOT_IN_A_BLOCK = frozenset({"role", "functionCall", "function_call", "function"})


class Answer(Protocol):
    @property
    def text(self) -> str: ...
    @property
    def ok(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class ProposedCall:
    """As the model wrote it, so any part may be wrong. A missing name is empty."""

    name: str
    arguments: str | Mapping[str, Any] | None
    provider_id: str | None


Answered = list[tuple[ProposedCall, Answer]]


@dataclass(frozen=True, slots=True)
class Proposal:
    calls: list[ProposedCall]
    _reply: Callable[[Answered], list[Message]] = field(repr=False)

    def messages(self, results: Sequence[Answer]) -> list[Message]:
        """The messages to append after the assistant's own, from one result for each call, in order."""
        if len(results) != len(self.calls):
            raise ValueError(f"{len(self.calls)} calls need as many results, not {len(results)}.")
        return self._reply(list(zip(self.calls, results, strict=True))) if results else []


def read_response(response: object) -> Proposal:
    """Read an SDK's object or a plain dict: a whole response, its assistant message, or its list of items.

    Of several choices or candidates, the first is read.
    """
    if isinstance(response, list | tuple):
        return _read_items(response, None)
    if isinstance(choices := _get(response, "choices"), list):
        if not choices:
            return Proposal([], _chat_reply)
        if (message := _get(choices[0], "message")) is not None:
            return _read_chat(message, _stop_reason(choices[0], "finish_reason"))
    elif isinstance(output := _get(response, "output"), list):
        details = _get(response, "incomplete_details")
        return _read_items(output, _get(details, "reason") or _get(response, "status"))
    elif (message := _get(output, "message")) is not None:
        return _read_items(_get(message, "content") or (), _stop_reason(response, "stopReason"))
    elif (role := _get(response, "role")) == "assistant":
        content = _get(response, "content")
        if isinstance(content, list) and not _get(response, "tool_calls"):
            return _read_items(content, _stop_reason(response, "stop_reason"))
        return _read_chat(response, None)
    elif (candidates := _get(response, "candidates")) is not None:
        first = candidates[0] if candidates else None
        return _read_gemini(_get(first, "content"), _get(first, "finish_reason", "finishReason"))
    elif _get(response, "prompt_feedback", "promptFeedback") is not None:
        return _read_gemini(None)  # the prompt was blocked
    elif role == "model" or (role is None and _get(response, "parts") is not None):
        return _read_gemini(response)
    elif _get(response, "type") == "function_call":
        return _read_items([response], None)
    raise _unrecognized(response)


def _unrecognized(response: object) -> ValueError:
    return ValueError(
        f"This {type(response).__name__} is not a response or assistant message of OpenAI (Chat Completions "
        "or Responses), Anthropic, Gemini or Bedrock Converse. Of a stream, pass the final response."
    )


def _get(holder: object, *names: str) -> Any:
    for name in names:
        value = holder.get(name) if isinstance(holder, dict | Mapping) else getattr(holder, name, None)
        if value is not None:
            return value
    return None


def _call(holder: object, arguments: object, provider_id: object) -> ProposedCall:
    name = _get(holder, "name")
    if not (arguments is None or isinstance(arguments, str | Mapping)):
        arguments = json.dumps(arguments, default=str)  # for the executor to refuse
    return ProposedCall(
        name if isinstance(name, str) else "", arguments, None if provider_id is None else str(provider_id)
    )


def as_stopped(call: ProposedCall, stop_reason: object, last: bool) -> ProposedCall:
    """The call, or cut-off JSON for the executor to refuse. `last` is whether the response ends with it.

    Text that is cut short shows that by itself. An object that an SDK has completed, or no text yet, would
    pass for what the model meant.
    """
    shows = isinstance(call.arguments, str) and call.arguments.strip()
    if stop_reason in _WITHDRAWN or (last and not shows and stop_reason in _CUT_SHORT):
        return replace(call, arguments="{")
    return call


def all_as_stopped(calls: Sequence[ProposedCall], stop_reason: object) -> list[ProposedCall]:
    """For a response that ends with the last of these."""
    return [as_stopped(call, stop_reason, call is calls[-1]) for call in calls]


def _stop_reason(holder: object, name: str) -> object:
    """A stream that broke off leaves it empty. A bare message has no place for one."""
    has_place = name in holder if isinstance(holder, Mapping) else hasattr(holder, name)
    return (_get(holder, name) or "incomplete") if has_place else None


def _read_chat(message: object, finish_reason: object) -> Proposal:
    calls = []
    for item in _get(message, "tool_calls") or ():
        function = _get(item, "function", "custom")
        calls.append(_call(function, _get(function, "arguments", "input"), _get(item, "id")))
    if not calls and _get(message, "function_call"):
        raise ValueError("This response uses the retired `function_call`: pass `tools=`, not `functions=`.")
    return Proposal(all_as_stopped(calls, finish_reason), _chat_reply)


def _read_items(items: Sequence[object], stop_reason: object) -> Proposal:
    """The output items of OpenAI Responses, or the content blocks of Anthropic or Bedrock."""
    calls: list[ProposedCall] = []
    reply = _responses_reply
    for item in items:
        kind = _get(item, "type")
        if kind == "function_call":
            call = _call(item, _get(item, "arguments"), _get(item, "call_id"))
        elif kind == "tool_use":
            call, reply = _call(item, _get(item, "input"), _get(item, "id")), _anthropic_reply
        elif kind == "fallback":  # the model that wrote the calls so far has declined, and another takes over
            calls = all_as_stopped(calls, "refusal")
            continue
        elif kind not in (None, "function"):
            continue
        elif not isinstance(item, Mapping) or item.keys() & _NOT_IN_A_BLOCK:
            raise _unrecognized(items)
        elif (use := item.get("toolUse")) is not None and _get(use, "type") != "server_tool_use":
            call, reply = _call(use, _get(use, "input"), _get(use, "toolUseId")), _bedrock_reply
        else:
            continue
        if kind == "function_call" and _get(item, "status") in ("incomplete", "in_progress"):
            call = as_stopped(call, "incomplete", True)
        calls.append(as_stopped(call, stop_reason, item is items[-1]))
    return Proposal(calls, reply)


def _read_gemini(content: object, finish_reason: object = None) -> Proposal:
    found = (_get(part, "function_call", "functionCall") for part in _get(content, "parts") or ())
    calls = [_call(call, _get(call, "args"), _get(call, "id")) for call in found if call is not None]
    return Proposal(all_as_stopped(calls, finish_reason), _gemini_reply)


def _chat_reply(answered: Answered) -> list[Message]:
    return [
        {"role": "tool", "tool_call_id": call.provider_id or "", "content": result.text}
        for call, result in answered
    ]


def _responses_reply(answered: Answered) -> list[Message]:
    return [
        {"type": "function_call_output", "call_id": call.provider_id or "", "output": result.text}
        for call, result in answered
    ]


def _anthropic_reply(answered: Answered) -> list[Message]:
    blocks = [
        {
            "type": "tool_result",
            "tool_use_id": call.provider_id or "",
            "content": result.text,
            "is_error": not result.ok,
        }
        for call, result in answered
    ]
    return [{"role": "user", "content": blocks}]


def _gemini_reply(answered: Answered) -> list[Message]:
    parts = []
    for call, result in answered:
        echoed = {"id": call.provider_id} if call.provider_id else {}
        response = {"output" if result.ok else "error": result.text}
        parts.append({"functionResponse": {**echoed, "name": call.name, "response": response}})
    return [{"role": "user", "parts": parts}]


def _bedrock_reply(answered: Answered) -> list[Message]:
    blocks = [
        {
            "toolUseId": call.provider_id or "",
            "content": [{"text": result.text}],
            "status": "success" if result.ok else "error",
        }
        for call, result in answered
    ]
    return [{"role": "user", "content": [{"toolResult": block} for block in blocks]}]
