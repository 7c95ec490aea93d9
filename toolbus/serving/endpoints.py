"""/livez, /readyz and /metrics. They have threads of their own, so that they answer for a blocked loop."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from socketserver import ThreadingTCPServer

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from toolbus_schemas.settings import SettingsError

from .board import Board
from .metrics import families
from .tally import BOUNDS

_UPPER_BOUNDS = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]


class Endpoints(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, board: Board, host: str, port: int) -> None:
        self.board = board
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise SettingsError(
                f"Cannot listen on {host}:{port}: {error.strerror}. "
                "Change TOOLBUS_HTTP_HOST or TOOLBUS_HTTP_PORT."
            ) from None


class _Handler(BaseHTTPRequestHandler):
    server: Endpoints
    timeout = 5

    def handle(self) -> None:
        with suppress(OSError):  # a prober that hangs up is no news
            super().handle()

    def do_GET(self) -> None:
        board, path = self.server.board, self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, generate_latest(_Scrape(board)))
        elif probe := {"/livez": board.not_live, "/readyz": board.not_ready}.get(path):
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
    def __init__(self, board: Board) -> None:
        self._board = board

    def collect(self) -> Iterator[Metric]:
        for family in families(self._board):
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
