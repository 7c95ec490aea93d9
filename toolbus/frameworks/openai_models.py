"""What compatible servers send and the Agents SDK cannot take.

It fails a run, or skips a call, on an id that is empty or reused. It pauses on arguments that are no object.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import orjson
from agents import Model, ModelResponse
from openai.types.responses import ResponseCompletedEvent, ResponseFunctionToolCall

from .link import distinct_ids


class Tidied(Model):
    """The same model, with such ids replaced and such arguments spelled out."""

    def __init__(self, inner: Model) -> None:
        self.inner = inner

    async def get_response(
        self, system_instructions: Any, input: Any, *more: Any, **named: Any
    ) -> ModelResponse:
        response = await self.inner.get_response(system_instructions, input, *more, **named)
        _tidy(response.output, input)
        return response

    async def stream_response(
        self, system_instructions: Any, input: Any, *more: Any, **named: Any
    ) -> AsyncIterator[Any]:
        async for event in self.inner.stream_response(system_instructions, input, *more, **named):
            if isinstance(event, ResponseCompletedEvent):
                _tidy(event.response.output, input)
            yield event

    def get_default_model_settings(self) -> Any:
        return self.inner.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self.inner.get_retry_advice(request)

    async def close(self) -> None:
        await self.inner.close()


def _tidy(output: Sequence[object], history: str | list[Any]) -> None:
    calls = [item for item in output if isinstance(item, ResponseFunctionToolCall)]
    taken = {item["call_id"] for item in history if isinstance(item, dict) and "call_id" in item}
    for call, call_id in zip(calls, distinct_ids([call.call_id for call in calls], taken), strict=True):
        call.call_id, call.arguments = call_id, as_object(call.arguments) or call.arguments


def as_object(text: str, may_be_wrapped: bool = True) -> str | None:
    """The text of the JSON object that the fleet would read in these arguments."""
    with suppress(ValueError):
        value = orjson.loads(text.strip() or "null")
        if isinstance(value, str) and may_be_wrapped:
            return as_object(value, False)
        return text if isinstance(value, dict) else "{}" if value is None else None
    return None
