"""/livez, /readyz and /metrics. They have threads of their own, so that they answer for a blocked loop."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from socketserver import ThreadingTCPServer
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from toolbus_schemas.metrics import BOUNDS, Family
from toolbus_schemas.settings import SettingsError

log = logging.getLogger("toolbus")

_UPPER_BOUNDS = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]


class Watched(NamedTuple):
    """A probe gives its problems, if there are any. All three are called from other threads."""

    not_live: Callable[[], list[str]]
    not_ready: Callable[[], list[str]]
    families: Callable[[], list[Family]]


@contextmanager
def endpoints(watched: Watched, host: str, port: int) -> Iterator[None]:
    with _Server(watched, host, port) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        log.info("Probes and metrics are on port %d.", server.server_address[1])
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, watched: Watched, host: str, port: int) -> None:
        self.watched = watched
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise SettingsError(
                f"Cannot listen on {host}:{port}: {error.strerror}. "
                "Change TOOLBUS_HTTP_HOST or TOOLBUS_HTTP_PORT."
            ) from None


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def handle(self) -> None:
        with suppress(OSError):  # a prober that hangs up is no news
            super().handle()

    def do_GET(self) -> None:
        watched, path = self.server.watched, self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, generate_latest(_Scrape(watched)))
        elif probe := {"/livez": watched.not_live, "/readyz": watched.not_ready}.get(path):
            problems = probe()
            self._reply(503 if problems else 200, "\n".join([*(problems or ["ok"]), ""]).encode())
        else:
            self._reply(404, b"There are /livez, /readyz and /metrics.\n")

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _Scrape(Collector):
    def __init__(self, watched: Watched) -> None:
        self._watched = watched

    def collect(self) -> Iterator[Metric]:
        for family in self._watched.families():
            name = family.name.replace(".", "_")
            if family.kind == "histogram":
                histogram = HistogramMetricFamily(
                    name, family.description, labels=family.labels, unit="seconds"
                )
                for labels, (*counts, seconds) in family.values.items():
                    buckets = list(zip(_UPPER_BOUNDS, accumulate(counts), strict=True))
                    histogram.add_metric(labels, buckets, seconds)
                yield histogram
            else:
                kind = CounterMetricFamily if family.kind == "counter" else GaugeMetricFamily
                numbers = kind(name, family.description, labels=family.labels)
                for labels, value in family.values.items():
                    numbers.add_metric(labels, value)
                yield numbers
