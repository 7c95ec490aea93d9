"""One live executor's metrics: as scraped, as pushed by OTLP, and as deploy/ and the manual name them."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.fleet import ROOT, until
from tests.operations.served import TARGET, WATCHED, Port
from toolbus_schemas import topics


@pytest.fixture
def collector():
    exports = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(ExportMetricsServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/metrics", exports
        server.shutdown()


async def test_metrics(fleet, collector):
    url, exports = collector
    executor = await fleet.spawn(TARGET, **WATCHED, OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=url).ready()
    port, run = Port(executor), (await fleet.client()).run(fleet.session(tenant="chosen", user="chosen"))
    for tool, arguments in [
        *[("pid", {})] * 3,
        ("pid", {"chosen": 1}),
        ("chosen", {}),
        ("fail", {}),
        ("ask", {}),
    ]:
        await run.call(tool, arguments)
    publisher = await fleet.bus.publisher()
    await publisher.send(topics.calls(fleet.name), 0, None, b"chosen")
    await publisher.close()

    for value, name, labels in [
        (3, "calls_total", {"tool": "pid", "code": "OK"}),
        (1, "calls_total", {"tool": "pid", "code": "INVALID_ARGS"}),
        (1, "calls_total", {"tool": "(unregistered)", "code": "TOOL_NOT_ALLOWED"}),
        (4, "call_duration_seconds_bucket", {"tool": "pid", "le": "300.0"}),
        (1, "rejected_records_total", {}),
        (1, "unknown_outcomes", {}),
        (1, "waiting_approvals", {}),
        (1, "ready", {}),
        (0, "lag", {}),
    ]:
        await until(lambda: port.shows(value, f"toolbus_{name}", **labels))  # noqa: B023
    await run.call("hold", {"path": str(gate := fleet.folder / "gate")}, wait=0)
    await until(lambda: port.shows(1, "toolbus_calls_in_flight"))
    await until(lambda: port.shows(1, "toolbus_lag"))
    await until(gate.exists)
    gate.unlink()
    await until(lambda: port.total("toolbus_ledger_duration_seconds_count"))
    assert "chosen" not in (await port.get("/metrics")).text
    forwarder = fleet.background("audit", "forward", "stdout", **WATCHED)
    await until(lambda: "on port" in forwarder.log)
    audit = Port(forwarder)
    await until(lambda: audit.says("/readyz", "ok"))
    await until(lambda: audit.total("toolbus_audit_shipped_total"))
    await until(lambda: audit.shows(0, "toolbus_audit_lag"))
    assert await audit.says("/livez", "ok")
    assert_deploy_and_manual_use_only(await port.samples() + await audit.samples())

    assert await executor.stop() == 0
    [pushed] = exports[-1].resource_metrics
    assert {"service.name", "service.instance.id"} <= {pair.key for pair in pushed.resource.attributes}
    metrics = {metric.name: metric for scope in pushed.scope_metrics for metric in scope.metrics}
    assert by_labels(metrics["toolbus.calls"].sum)["OK", "pid"].as_int == 3
    durations = by_labels(metrics["toolbus.call.duration"].histogram)["pid",]
    assert durations.count == sum(durations.bucket_counts) == 4
    assert len(durations.bucket_counts) == len(durations.explicit_bounds) + 1


def by_labels(data):
    return {
        tuple(sorted(a.value.string_value for a in point.attributes)): point for point in data.data_points
    }


def assert_deploy_and_manual_use_only(samples):
    scraped = {sample.name for sample in samples}
    labels = {"job", "instance", "namespace", *(label for sample in samples for label in sample.labels)}
    for file in ("grafana/toolbus.json", "prometheus/alerts.yml", "helm/toolbus/templates/scaling.yaml"):
        text = (ROOT / "deploy" / file).read_text()
        assert set() < set(re.findall(r"\btoolbus_\w+", text)) <= scraped, file
        grouped = " ".join(re.findall(r"\bby \(([^)]*)\)", text)).replace(",", " ").split()
        assert {*grouped, *re.findall(r"[{,] ?(\w+)(?:=|!=|=~|!~)\\?\"", text)} <= labels, file
    documented = set(re.findall(r"`(toolbus_\w+)`", (ROOT / "docs/operations.md").read_text()))
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in scraped}
