"""OpenTelemetry, as both ends use it: export by the standard settings, W3C headers, and messaging spans."""

import os
import re
from importlib import import_module
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, Tracer

from .bus import Headers
from .codes import Code
from .settings import SettingsError

_TRACEPARENT = re.compile(rb"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")
_NOT_ERRORS = (Code.OK, Code.PENDING, Code.APPROVAL_REQUIRED)
# Calls stand still while spans are encoded. The SDK's five seconds' worth would hold them up for over 20 ms.
_EXPORT_MS = 500


def otlp_exporter(signal: str, name: str) -> Any:
    """The exporter that OTEL_* asks for, if any. `signal` is "traces" or "metrics"; `name` is its class."""

    def setting(suffix: str) -> str | None:
        own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}")
        return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{suffix}")

    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    if "otlp" not in chosen.split(","):
        return None
    transport = "grpc" if setting("PROTOCOL") == "grpc" else "http"
    try:
        module = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{signal[:-1]}_exporter")
    except ModuleNotFoundError:
        raise SettingsError("OTLP over gRPC needs the `grpc` extra of toolbus.") from None
    return getattr(module, name)()


def resource(service: str) -> Any:
    from opentelemetry.sdk.resources import Resource

    found = Resource.create()
    named = not str(found.attributes["service.name"]).startswith("unknown_service")
    return found if named else found.merge(Resource({"service.name": service}))


def own_tracer_provider(service: str) -> Any:
    """A provider that exports by OTLP, unless the application has set one up or no export is asked for."""
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    exporter = otlp_exporter("traces", "OTLPSpanExporter")
    if exporter is None:
        return None
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=resource(service))
    delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_MS
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=delay))
    return provider


def headers_of(span: SpanContext) -> Headers:
    if not span.is_valid:
        return ()
    parent = ("traceparent", b"00-%032x-%016x-%02x" % (span.trace_id, span.span_id, span.trace_flags))
    return (parent, ("tracestate", span.trace_state.to_header().encode())) if span.trace_state else (parent,)


class Sender(NonRecordingSpan):
    """The span that sent a record. Most calls are not sampled, so it is decoded only if someone asks."""

    def __init__(self, parent: re.Match[bytes], state: bytes | None) -> None:
        self._parent, self._state = parent, state
        self.trace_id, self.sampled = parent[1].decode(), parent[3][1] in b"13579bdf"

    def get_span_context(self) -> SpanContext:
        trace_id, span_id, flags = (int(part, 16) for part in self._parent.groups())
        state = trace.TraceState.from_header([self._state[:512].decode("latin-1")] if self._state else [])
        return SpanContext(trace_id, span_id, True, trace.TraceFlags(flags), state)

    def __repr__(self) -> str:
        return f"Sender({self.trace_id})"


def sender_of(headers: Headers) -> Sender | None:
    """The SDK's propagator does the same at several times the cost."""
    found = dict(headers)
    parent = _TRACEPARENT.fullmatch(found.get("traceparent") or b"")
    return Sender(parent, found.get("tracestate")) if parent else None


def start_messaging_span(
    tracer: Tracer, operation: str, topic: str, partition: int, call_id: str, context: Context | None = None
) -> Span:
    """`operation` is "send" or "process"."""
    kind = SpanKind.PRODUCER if operation == "send" else SpanKind.CONSUMER
    span = tracer.start_span(f"{operation} {topic}", context, kind)
    if span.is_recording():
        span.set_attributes(
            {
                "messaging.system": "kafka",
                "messaging.operation.name": operation,
                "messaging.operation.type": operation,
                "messaging.destination.name": topic,
                "messaging.destination.partition.id": str(partition),
                "messaging.message.id": call_id,
            }
        )
    return span


def end_span(span: Span, code: str, effect: str) -> None:
    """Only the code is recorded: messages and exceptions can hold arguments."""
    span.set_attributes({"toolbus.code": str(code), "toolbus.effect": effect})
    if code not in _NOT_ERRORS:
        span.set_attribute("error.type", str(code))
        span.set_status(StatusCode.ERROR)
    span.end()
