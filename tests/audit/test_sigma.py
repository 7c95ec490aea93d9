import pytest

from tests.audit.logs import event
from tests.audit.sending import LOG
from tests.audit.sigma import fired
from toolbus_consumers import ocsf
from toolbus_consumers.findings import Finding, Kind

START = 1_900_000_000_000


def series(count, apart=1000, vary=(), **fields):
    return [
        event(**fields | {"time": START + n * apart} | {name: str(n) for name in vary}) for n in range(count)
    ]


REFUSED = {"code": "FORBIDDEN", "decision": "deny"}
FORGED = {"code": "UNAUTHENTICATED", "decision": "deny", "tenant": "", "user": "", "reason": "bad_signature"}
CASES = {
    "ordinary work": (series(50, vary=["args_hash"]), None),
    "ten refusals": (series(5, **REFUSED) + series(5, code="TOOL_NOT_ALLOWED"), "repeated_refusals"),
    "nine refusals, each delivered twice": (series(9, **REFUSED) * 2, None),
    "refusals over an hour": (series(10, apart=360_000, **REFUSED), None),
    "refusals of ten users": (series(10, vary=["user"], **REFUSED), None),
    "one user name in ten tenants": (series(10, vary=["tenant"], **REFUSED), None),
    "a busy user": (series(20, code="RATE_LIMITED", decision="deny"), None),
    "ten absent ids": (series(10, vary=["args_hash"], code="NOT_FOUND"), "probing_of_ids"),
    "one absent id, often": (series(20, code="NOT_FOUND"), None),
    "five forged calls": (series(5, **FORGED), "failed_authentication"),
    "four forged calls": (series(4, **FORGED), None),
    "expired sessions": (series(20, code="UNAUTHENTICATED", decision="deny"), None),
    "an unknown outcome": (series(1, code="OUTCOME_UNKNOWN", effect="unknown"), "unknown_outcome"),
    "a read that timed out": (series(1, code="TIMEOUT"), None),
}


@pytest.mark.parametrize("case", CASES)
def test_rules_on_events(case):
    events, rule = CASES[case]
    seal, proven, _ = LOG.checked(*events)
    documents = [ocsf.seal_event(seal), *(ocsf.activity(seal, one) for one in proven)]
    assert fired(documents) == {rule} - {None}


@pytest.mark.parametrize("kind", Kind)
def test_rules_on_alerts(kind):
    expected = set() if kind is Kind.PARKED else {"broken_chain"}
    assert fired([ocsf.alert(Finding(kind, "f.audit:0:1", "detail"), "f", START)]) == expected
