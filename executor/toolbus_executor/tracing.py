"""The executor's spans for one call. A call that is not sampled opens none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace import Span

from toolbus_schemas.bus import Headers, Record
from toolbus_schemas.events import Outcome
from toolbus_schemas.telemetry import end_span, headers_of, sender_of, start_messaging_span

_tracer = trace.get_tracer("toolbus")


class Trace:
    __slots__ = ("id", "span")

    def __init__(self, trace_id: str, span: Span | None) -> None:
        self.id, self.span = trace_id, span

    @staticmethod
    def start(record: Record, call_id: str, group: str) -> Trace:
        """Make the call's trace current for the rest of this task, so that logs and handlers join it."""
        if sender := sender_of(record.headers):
            context.attach(trace.set_span_in_context(sender))
            if not sender.sampled:
                return Trace(sender.trace_id, None)
        span = start_messaging_span(_tracer, "process", record.topic, record.partition, call_id)
        if not span.get_span_context().is_valid:
            return UNTRACED
        trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        context.attach(trace.set_span_in_context(span))
        if not span.is_recording():
            return Trace(trace_id, None)
        span.set_attributes({"messaging.consumer.group.name": group, "messaging.kafka.offset": record.offset})
        return Trace(trace_id, span)

    @contextmanager
    def executing(self, tool: str, call_id: str) -> Iterator[Span]:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call_id,
        }
        span = _tracer.start_span(f"execute_tool {tool}", attributes=attributes)
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            yield span

    def answer(self, topic: str, partition: int, call_id: str, outcome: Outcome) -> Headers:
        """End the call's span, and give the headers that carry the trace back."""
        if self.span is None:
            return ()
        process, self.span = self.span, None
        send = start_messaging_span(
            _tracer, "send", topic, partition, call_id, trace.set_span_in_context(process)
        )
        send.end()
        end_span(process, outcome.code, outcome.effect)
        return headers_of(send.get_span_context())


UNTRACED = Trace("", None)
