"""Starts whichever of the HTTP port and OTLP export the settings ask for. The other is never imported."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from toolbus_schemas.settings import ExecutorSettings
from toolbus_schemas.telemetry import otlp_exporter

from .board import Board

log = logging.getLogger("toolbus")

_LAST_EXPORT_MS = 3000


@contextmanager
def monitored(board: Board, settings: ExecutorSettings) -> Iterator[bool]:
    """Gives whether anything reads the board."""
    exporter = otlp_exporter("metrics", "OTLPMetricExporter")
    with ExitStack() as stack:
        if settings.http_port is not None:
            from .endpoints import Endpoints

            server = stack.enter_context(Endpoints(board, settings.http_host, settings.http_port))
            threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
            stack.callback(server.shutdown)
            log.info("Probes and metrics are on port %d.", server.server_address[1])
        if exporter:
            from .otlp import start_export

            provider = start_export(board, exporter, f"{settings.fleet}-executor")
            stack.callback(provider.shutdown, _LAST_EXPORT_MS)
        yield settings.http_port is not None or exporter is not None
