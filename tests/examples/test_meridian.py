"""The Meridian example, through real Kafka and Redis."""

import asyncio
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from examples.meridian.database import EU, Database
from examples.meridian.tools import tools
from tests.fleet import until
from toolbus_executor import tracing


@pytest.fixture
def queries(monkeypatch):
    """The account ids that the database was asked for."""
    asked, account = [], Database.account

    def counted(self, tenant, account_id):
        asked.append(account_id)
        return account(self, tenant, account_id)

    monkeypatch.setattr(Database, "account", counted)
    return asked


@pytest.fixture
async def run(fleet):
    await fleet.worker(tools)
    return (await fleet.client()).run(fleet.session(EU, roles=["account:read"]))


async def audited(fleet, result):
    (event,) = await until(lambda: fleet.audit(call_id=result.call_id))
    assert (event["tenant"], event["code"], event["effect"]) == (EU, result.code, "none")
    assert "Review" not in str(event)
    assert "Minutes" not in str(event)
    return event


async def test_a_lookup_gives_the_declared_fields_and_five_notes(fleet, run):
    result = await run.call("lookup_account", {"accountId": "acct_eu_1"})

    notes = [f"Review {number}: on track." for number in (7, 6, 5, 4, 3)]
    assert result.value == {
        "id": "acct_eu_1",
        "name": "Nordlicht Logistik",
        "segment": "mid-market",
        "notes": notes,
        "version": 3,
    }
    assert json.loads(result.text) == result.value
    event = await audited(fleet, result)
    assert (event["user"], event["service"], event["run"], event["args"]) == ("u1", "agent", run.id, "")


async def test_another_tenants_account_looks_absent(fleet, run, caplog, monkeypatch):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("toolbus"))
    caplog.set_level("DEBUG")

    foreign = await run.call("lookup_account", {"accountId": "acct_us_204"})
    absent = await run.call("lookup_account", {"accountId": "acct_eu_999"})

    assert foreign.code == absent.code == "NOT_FOUND"
    assert (foreign.text, foreign.reason) == (absent.text, absent.reason)
    traced = [span.to_json() for span in spans.get_finished_spans()]
    assert any("execute_tool lookup_account" in span for span in traced)
    everything = f"{foreign.text} {await audited(fleet, foreign)} {caplog.text} {traced}"
    for field in ("acct_us_204", "Cascade", "Renewal", "enterprise", "meridian-us"):
        assert field not in everything


async def test_bad_calls_never_touch_the_database(fleet, run, queries):
    no_role = (await fleet.client()).run(fleet.session(EU))
    results = [
        await run.call("lookup_account", {"accountId": "acct_us_204", "tenantId": "meridian-us"}),
        await run.call("lookup_account", {"accountId": "acct_eu_1' OR 1=1"}),
        await no_role.call("lookup_account", {"accountId": "acct_eu_1"}),
        await run.call("delete_account", {"accountId": "acct_eu_1"}),
    ]

    assert [r.code for r in results] == ["INVALID_ARGS", "INVALID_ARGS", "FORBIDDEN", "TOOL_NOT_ALLOWED"]
    assert "tenantId" in results[0].text
    assert "accountId" in results[1].text
    assert queries == []
    for result in results:
        assert (await audited(fleet, result))["decision"] == "deny"


async def test_a_slow_lookup_times_out_after_one_retry(fleet, run, queries):
    result = await run.call("lookup_account", {"accountId": "acct_eu_slow"})

    assert result.code == "TIMEOUT"
    assert queries == ["acct_eu_slow"] * 2
    await audited(fleet, result)


async def test_an_oversized_record_gives_no_part_of_itself(fleet, run):
    result = await run.call("lookup_account", {"accountId": "acct_eu_big"})

    assert (result.code, result.value) == ("RESULT_TOO_LARGE", None)
    assert "Minutes" not in result.text
    await audited(fleet, result)


async def test_identical_calls_in_a_run_query_once(fleet, run, queries):
    results = await asyncio.gather(
        *(run.call("lookup_account", {"accountId": "acct_eu_1"}) for _ in range(3))
    )
    results.append(await run.call("lookup_account", '{ "accountId": "acct_eu_1" }'))

    assert queries == ["acct_eu_1"]
    assert [result.replayed for result in results] == [False, True, True, True]
    assert len({result.text for result in results}) == 1
    for result in results:
        assert (await audited(fleet, result))["replayed"] == result.replayed


@pytest.mark.parametrize(
    ("user", "employee", "cents"),
    [
        ("emp_1", "emp_1", 16_050),
        ("emp_3", "emp_2", 9_900),
        ("emp_2", "emp_1", None),
        ("emp_1", "emp_3", None),
    ],
)
async def test_expenses_are_for_oneself_and_ones_manager(harness, user, employee, cents):
    run = (await harness(tools)).run(tenant=EU, user=user, roles=["expense:read"])

    result = await run.call("get_expense_total", {"employee_id": employee, "month": "2026-11"})

    assert (result.value["cents"] if result.ok else result.code) == (cents or "FORBIDDEN")
