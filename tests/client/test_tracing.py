"""One trace across the client and a real executor process, exported by OTLP."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

from toolbus.demo.spans import span_receiver
from toolbus_schemas.telemetry import own_tracer_provider, sender_of

INTERNAL, PRODUCER, CONSUMER = 1, 4, 5


async def test_a_sampled_call_is_one_trace_with_no_arguments_or_results(fleet, monkeypatch):
    with span_receiver() as (endpoint, received):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", endpoint)
        executor = await fleet.spawn("examples.meridian.tools:tools", OTEL_SERVICE_NAME="fleet").ready()
        client = await fleet.client()
        run = client.run(fleet.session("meridian-eu", roles=["account:read"]))
        await run.tools("openai")
        agents = {}
        for account, sampler in (
            ("acct_eu_1", ALWAYS_ON),
            ("acct_x", ALWAYS_ON),
            ("acct_eu_big", ALWAYS_OFF),
        ):
            with TracerProvider(sampler).get_tracer("agent").start_as_current_span("agent") as span:
                agents[account] = (
                    span.get_span_context(),
                    await run.call("lookup_account", {"accountId": account}),
                )
        await client.__aexit__()
        await executor.stop()

    def spans_of(account):
        context, result = agents[account]
        return [r for r in received if int.from_bytes(r.span.trace_id) == context.trace_id], context, result

    spans, agent, result = spans_of("acct_eu_1")
    by_id = {r.span.span_id: r.span.name for r in spans} | {agent.span_id.to_bytes(8): "agent"}
    calls, results = f"{fleet.name}.calls", f"{fleet.name}.results.agent"
    assert {r.span.name: (r.service, r.span.kind, by_id[r.span.parent_span_id]) for r in spans} == {
        f"send {calls}": ("agent", PRODUCER, "agent"),
        f"process {calls}": ("fleet", CONSUMER, f"send {calls}"),
        "execute_tool lookup_account": ("fleet", INTERNAL, f"process {calls}"),
        f"send {results}": ("fleet", PRODUCER, f"process {calls}"),
        f"process {results}": ("agent", CONSUMER, f"send {results}"),
    }
    attributes = {r.span.name: {a.key: a.value.string_value for a in r.span.attributes} for r in spans}
    assert attributes[f"send {calls}"]["messaging.system"] == "kafka"
    assert attributes["execute_tool lookup_account"]["gen_ai.operation.name"] == "execute_tool"
    assert attributes["execute_tool lookup_account"]["gen_ai.tool.call.id"] == result.call_id
    failed = [r.span for r in spans_of("acct_x")[0] if r.span.name.startswith("execute_tool")]
    assert [a.value.string_value for a in failed[0].attributes if a.key == "error.type"] == ["NOT_FOUND"]
    for text in ("acct_", "Nordlicht", "No such"):
        assert text not in str(received)

    unsampled, agent, result = spans_of("acct_eu_big")
    assert unsampled == []
    assert (await fleet.audit(call_id=result.call_id))[0]["trace_id"] == f"{agent.trace_id:032x}"


@pytest.mark.parametrize(
    "value",
    [None, b"", b"00-zz-01-01", b"00-" + b"0" * 32 + b"-01-01", b"00-" + b"f" * 99 + b"-01-01", b"\xff"],
)
def test_a_broken_trace_header_is_ignored(value):
    assert sender_of([("traceparent", value)]) is None


@pytest.mark.parametrize(("given", "seconds"), [("", 0.5), ("7000", 7)])
def test_spans_leave_in_small_exports_unless_the_delay_is_set(monkeypatch, given, seconds):
    monkeypatch.setattr(trace, "get_tracer_provider", trace.ProxyTracerProvider)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:9/v1/traces")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", given)
    provider = own_tracer_provider("agent")
    provider.shutdown()

    [processor] = provider._active_span_processor._span_processors
    assert processor._batch_processor._schedule_delay == seconds
