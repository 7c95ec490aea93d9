"""A tiny OTLP receiver on loopback, so that the demo can show what both processes really export."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass(frozen=True)
class ReceivedSpan:
    service: str
    span: Any  # OTLP's Span message


@contextmanager
def span_receiver() -> Iterator[tuple[str, list[ReceivedSpan]]]:
    """Gives its endpoint, and the list that it fills."""
    received: list[ReceivedSpan] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for group in request.resource_spans:
                (service,) = (
                    a.value.string_value for a in group.resource.attributes if a.key == "service.name"
                )
                received.extend(
                    ReceivedSpan(service, span) for scope in group.scope_spans for span in scope.spans
                )
            self.send_response(200)
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            """Requests are not worth a line each."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", received
        finally:
            server.shutdown()


def tree(spans: list[ReceivedSpan], parent: bytes, depth: int = 0) -> Iterator[str]:
    """The spans below `parent`, one on each line."""
    children = (found for found in spans if found.span.parent_span_id == parent)
    for found in sorted(children, key=lambda found: found.span.start_time_unix_nano):
        span = found.span
        milliseconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6
        yield f"{'  ' * depth + span.name:<48} {found.service:<17} {milliseconds:7.1f} ms"
        yield from tree(spans, span.span_id, depth + 1)
