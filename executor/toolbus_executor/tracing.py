"""The executor's spans for one call. A call that is not sampled opens none."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace import Span

from toolbus_schemas.bus import Headers
from toolbus_schemas.events import Outcome
from toolbus_schemas.telemetry import end_span, headers_of, sender_of, start_messaging_span

from .calls import Call

_tracer = trace.get_tracer("toolbus")
_NO_CONTEXT = context.Context()


def join_trace(call: Call, group: str) -> None:
    """Make the call's trace current in this context, so that logs and handlers join it."""
    record = call.record
    assert record is not None
    if sender := sender_of(record.headers):
        context.attach(trace.set_span_in_context(sender, _NO_CONTEXT))
        if not sender.sampled:
            call.trace_id = sender.trace_id
            return
    span = start_messaging_span(_tracer, "process", record.topic, record.partition, call.id)
    if span.get_span_context().is_valid:
        call.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        context.attach(trace.set_span_in_context(span))
    if span.is_recording():
        span.set_attributes({"messaging.consumer.group.name": group, "messaging.kafka.offset": record.offset})
        call.trace = Trace(span)


class Trace:
    """Of a call that is sampled, until it is answered."""

    def __init__(self, process: Span) -> None:
        self._process = process

    @contextmanager
    def executing(self, call: Call) -> Iterator[Span]:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
        }
        span = _tracer.start_span(f"execute_tool {call.name}", attributes=attributes)
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            yield span

    def answer(self, call: Call, outcome: Outcome) -> Headers:
        """End the call's span, and give the headers that carry the trace back."""
        call.trace = None
        parent = trace.set_span_in_context(self._process)
        send = start_messaging_span(_tracer, "send", call.caller.topic, call.reply_partition, call.id, parent)
        send.end()
        end_span(self._process, outcome.code, outcome.effect)
        return headers_of(send.get_span_context())
