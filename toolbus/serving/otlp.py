"""Hands the totals to the OpenTelemetry SDK, which exports them."""

import time
import uuid
from collections.abc import Iterable
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    DataT,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricProducer,
    NumberDataPoint,
    PeriodicExportingMetricReader,
    ScopeMetrics,
    Sum,
)
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from toolbus_schemas.metrics import BOUNDS, Family
from toolbus_schemas.telemetry import resource

from .board import Board
from .metrics import families


def start_export(board: Board, exporter: Any, service: str) -> MeterProvider:
    reader = PeriodicExportingMetricReader(exporter, metric_producers=[_Producer(board)])
    # Without an id, a backend would take all replicas' totals for one series.
    instance = Resource({"service.instance.id": str(uuid.uuid4())})
    return MeterProvider([reader], instance.merge(resource(service)), shutdown_on_exit=False)


class _Producer(MetricProducer):
    def __init__(self, board: Board) -> None:
        self._board, self._since = board, time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> Iterable[ScopeMetrics]:
        metrics = [
            Metric(family.name, family.description, "s" * (family.kind == "histogram"), self._data(family))
            for family in families(self._board)
            if family.values
        ]
        return [ScopeMetrics(InstrumentationScope("toolbus"), metrics, "")]

    def _data(self, family: Family) -> DataT:
        times, total = (self._since, time.time_ns()), AggregationTemporality.CUMULATIVE
        points = [(dict(zip(family.labels, key, strict=True)), value) for key, value in family.values.items()]
        if family.kind == "histogram":
            buckets = [
                HistogramDataPoint(labels, *times, sum(counts), seconds, counts, BOUNDS, None, None)
                for labels, (*counts, seconds) in points
            ]
            return Histogram(buckets, total)
        numbers = [NumberDataPoint(labels, *times, value) for labels, value in points]
        return Sum(numbers, total, is_monotonic=True) if family.kind == "counter" else Gauge(numbers)
