"""Starts whichever of the HTTP port and OTLP export the settings ask for. The other is never imported."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from toolbus_schemas.settings import ExecutorSettings
from toolbus_schemas.telemetry import otlp_exporter

from .board import Board
from .metrics import families

_LAST_EXPORT_MS = 3000


@contextmanager
def monitored(board: Board, settings: ExecutorSettings) -> Iterator[bool]:
    """Gives whether anything reads the board."""
    exporter = otlp_exporter("metrics", "OTLPMetricExporter")
    with ExitStack() as stack:
        if settings.http_port is not None:
            from toolbus.endpoints import Watched, endpoints

            watched = Watched(board.not_live, board.not_ready, partial(families, board))
            stack.enter_context(endpoints(watched, settings.http_host, settings.http_port))
        if exporter:
            from .otlp import start_export

            provider = start_export(board, exporter, f"{settings.fleet}-executor")
            stack.callback(provider.shutdown, _LAST_EXPORT_MS)
        yield settings.http_port is not None or exporter is not None
