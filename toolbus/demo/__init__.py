"""The demo: an agent's calls go through real Kafka and Redis to an executor in another process."""

import asyncio
import json
import os
import signal
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from opentelemetry import trace

from toolbus.client import Client
from toolbus.local.dev import dev_stack
from toolbus.local.process import Child, failure, finish
from toolbus.local.programs import Progress
from toolbus.results import Result
from toolbus.sessions import Issuer
from toolbus_schemas import topics
from toolbus_schemas.audit import AuditEvent, unverified_events
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.settings import KafkaSettings
from toolbus_schemas.telemetry import own_tracer_provider

from .spans import ReceivedSpan, span_receiver, tree

# What the model proposes, and why it is worth watching.
CALLS: list[tuple[str, str, dict[str, Any]]] = [
    ("An account of the user's own tenant", "lookup_account", {"accountId": "acct_eu_1"}),
    ("The same again, served from the ledger", "lookup_account", {"accountId": "acct_eu_1"}),
    ("Another tenant's account looks absent", "lookup_account", {"accountId": "acct_us_204"}),
    (
        "The model cannot choose the tenant",
        "lookup_account",
        {"accountId": "acct_us_204", "tenantId": "meridian-us"},
    ),
    ("A record that is too large is not cut", "lookup_account", {"accountId": "acct_eu_big"}),
    ("A tool that does not exist", "delete_account", {"accountId": "acct_eu_1"}),
    ("The user's own expenses", "get_expense_total", {"employee_id": "emp_1", "month": "2026-11"}),
    ("A colleague's expenses", "get_expense_total", {"employee_id": "emp_2", "month": "2026-11"}),
]
_AUDITED = ("tenant", "user", "tool", "decision", "reason", "code", "effect", "replayed")


def run_demo(progress: Progress) -> None:
    # The demo has a fleet of its own, and must not reach the user's.
    for name in [name for name in os.environ if name.upper().startswith(("TOOLBUS_", "OTEL_"))]:
        del os.environ[name]
    with TemporaryDirectory() as temporary, span_receiver() as (endpoint, spans):
        folder = Path(temporary)
        with dev_stack(folder, progress):
            os.environ.update(
                TOOLBUS_ENV_FILE=str(folder / "env"), OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=endpoint
            )
            provider = own_tracer_provider("research")
            trace.set_tracer_provider(provider)
            progress("Starting an executor")
            with _executor(folder / "executor"):
                results = asyncio.run(_agent())
            provider.shutdown()
            audit = asyncio.run(_audit_log())
    for number, (proposal, result) in enumerate(zip(CALLS, results, strict=True), 1):
        _show(number, proposal, result, audit[result.call_id], spans)


@contextmanager
def _executor(folder: Path) -> Iterator[None]:
    folder.mkdir()
    command = [sys.executable, "-m", "toolbus", "run", "toolbus_meridian.tools:tools"]
    with closing(Child(command, folder)) as executor:
        ends = time.monotonic() + 60
        while "Ready" not in executor.output():
            if executor.wait(0.05) is not None or time.monotonic() > ends:
                raise failure("The executor did not start", executor)
        yield
        executor.send(signal.SIGTERM)
        finish("The executor did not stop cleanly", executor, 30)


async def _agent() -> list[Result]:
    session = Issuer().issue(
        tenant="meridian-eu", user="emp_1", roles=["account:read", "expense:read"], service="research"
    )
    results = []
    async with Client(service="research") as client:
        run = client.run(session)
        await run.tools("anthropic")  # as an agent does before it asks its model
        for _, tool, arguments in CALLS:
            with trace.get_tracer("demo").start_as_current_span("invoke_agent research"):
                results.append(await run.call(tool, arguments))
    return results


async def _audit_log() -> dict[str, AuditEvent]:
    settings = KafkaSettings.load()
    scan = KafkaBus(settings).scan(topics.audit(settings.fleet))
    events = [
        e async for records in scan for record in records for e in unverified_events(record.value or b"")
    ]
    return {event["call_id"]: event for event in events}


def _show(
    number: int, proposal: tuple[str, str, Any], result: Result, event: AuditEvent, spans: list[ReceivedSpan]
) -> None:
    title, tool, arguments = proposal
    fields: Any = event
    own = [found for found in spans if found.span.trace_id.hex() == event["trace_id"]]
    print(f"\n{number}. {title}")
    for label, lines in {
        "call": [f"{tool} {json.dumps(arguments)}"],
        "result": textwrap.wrap(result.text, 100),
        "audit": textwrap.wrap(" ".join(f"{name}={fields[name]}" for name in _AUDITED if fields[name]), 100),
        "trace": [event["trace_id"], *tree(own, b"")],
    }.items():
        print(f"   {label:<7}" + f"\n{'':10}".join(lines))
