"""The Agents SDK fails a run, or skips a call, on a call id that is empty or reused, as some servers' are."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from agents import Model, ModelResponse
from openai.types.responses import ResponseCompletedEvent, ResponseFunctionToolCall

from .link import distinct_ids


class DistinctIds(Model):
    """The same model, with such ids replaced."""

    def __init__(self, inner: Model) -> None:
        self.inner = inner

    async def get_response(
        self, system_instructions: Any, input: Any, *more: Any, **named: Any
    ) -> ModelResponse:
        response = await self.inner.get_response(system_instructions, input, *more, **named)
        _rename(response.output, input)
        return response

    async def stream_response(
        self, system_instructions: Any, input: Any, *more: Any, **named: Any
    ) -> AsyncIterator[Any]:
        async for event in self.inner.stream_response(system_instructions, input, *more, **named):
            if isinstance(event, ResponseCompletedEvent):
                _rename(event.response.output, input)
            yield event

    def get_default_model_settings(self) -> Any:
        return self.inner.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self.inner.get_retry_advice(request)

    async def close(self) -> None:
        await self.inner.close()


def _rename(output: Sequence[object], history: str | list[Any]) -> None:
    calls = [item for item in output if isinstance(item, ResponseFunctionToolCall)]
    taken = {item["call_id"] for item in history if isinstance(item, dict) and "call_id" in item}
    for call, call_id in zip(calls, distinct_ids([call.call_id for call in calls], taken), strict=True):
        call.call_id = call_id
