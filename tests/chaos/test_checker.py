"""The checker on made-up histories: each promise can fail, and a stated limit excuses nothing else."""

import math
from dataclasses import replace

import pytest

from tests.chaos.checker import FROZEN_OVERLAPS, SENT_AGAIN, check, seconds_until_flow, vacuous
from tests.chaos.history import Attempt, Episode, Event, History, Question

NOT_IN_FLIGHT = "unknowns after a SIGKILL that were not in flight"
UNKNOWN = {"code": "OUTCOME_UNKNOWN", "effect": "unknown", "value": None}
REFUSED = {"code": "TIMEOUT", "effect": "none", "value": None}


def asked(intent="a", at=10, **changes):
    said = {"call_id": intent, "code": "OK", "effect": "applied", "value": {"tenant": "t", "intent": intent}}
    return replace(Question("write", "t", intent, at, "append", answered=at + 30, **said), **changes)


def ran(intent="a", at=10, **changes):
    attempt = Attempt("t", intent, "append", intent, intent, 1, at, at, applied=at + 0.5, end=at + 1)
    return replace(attempt, **changes)


def audited(call_id, **changes):
    return {"call_id": call_id, "tenant": "t", "effect": "unknown"} | changes


def broken(questions, attempts=(), **more):
    """The names that the checker lists. Unless `audit` is given, every call is in it."""
    more.setdefault("audit", [audited(item.call_id, tenant=item.tenant) for item in (*questions, *attempts)])
    found = check(History(8, list(questions), list(attempts), **more))
    return [name for name, cases in found.items() if cases]


def test_a_clean_history_breaks_nothing():
    assert broken([asked(), asked("b", **REFUSED), asked("c", **UNKNOWN)], [ran()]) == []


@pytest.mark.parametrize(
    ("second", "loss", "expected"),
    [
        ({}, None, "double writes"),
        ({"applied": None}, None, "double writes"),
        ({"call_id": "other"}, None, "double writes"),
        ({}, 15, "double writes"),
        ({"call_id": "other"}, 5, "double writes"),
        ({"call_id": "other", "sent": 12}, 15, "double writes"),
        ({"call_id": "other"}, 15, SENT_AGAIN),
    ],
)
def test_a_second_run_is_excused_only_as_a_new_call_after_a_loss(second, loss, expected):
    events = [Event("lost", loss, loss + 1)] if loss else []
    assert broken([asked()], [ran(), ran(at=20, **second)], events=events) == [expected]


def test_an_idempotent_write_may_run_again_only_under_the_same_key():
    first = ran(tool="upsert")
    assert broken([asked()], [first, ran(at=20, tool="upsert")]) == []
    assert broken([asked()], [first, ran(at=20, tool="upsert", key="other")]) == ["double writes"]


def test_silence_is_unanswered_unless_the_workload_caused_it():
    silent = asked(reason="no_answer", **UNKNOWN)
    assert broken([silent]) == broken([asked(answered=math.inf, code="", effect="")]) == ["unanswered"]
    assert broken([replace(silent, reason="still_running")]) == ["unanswered"]
    assert broken([replace(silent, risky=True), asked("b", code="", effect="", abandoned=True)]) == []


@pytest.mark.parametrize(
    ("questions", "attempts"),
    [
        ([asked()], []),
        ([asked()], [ran(applied=None)]),
        ([asked()], [ran(at=100)]),
        ([asked(**REFUSED), asked(**UNKNOWN)], [ran(at=100)]),
        ([asked(**REFUSED)], [ran(call_id="twin")]),
        ([asked(), asked(at=20, kind="resume", **REFUSED)], [ran()]),
    ],
)
def test_false_effects(questions, attempts):
    assert broken(questions, attempts) == ["false effects"]


def test_the_audit_log_has_to_be_true_as_well():
    assert broken([asked()], [ran()], audit=[audited("a", effect="none")]) == ["false effects"]
    assert broken([asked(**UNKNOWN)], audit=[audited("a", effect="applied")]) == ["false effects"]


@pytest.mark.parametrize(
    ("event", "second_at", "expected"),
    [
        (None, 20, ["overlaps"]),
        (Event("frozen", 11, 23, pid=1), 20, [FROZEN_OVERLAPS]),
        (Event("frozen", 11, 23, pid=1), 12, ["overlaps"]),  # the lease still held
        (Event("frozen", 11, 17, pid=1), 20, ["overlaps"]),  # too short
        (Event("frozen", 11, 23, pid=3), 20, ["overlaps"]),  # a bystander
        (Event("frozen", 0, 9.5, pid=1), 20, ["overlaps"]),  # before the write
        (Event("lost", 11, 12), 20, ["overlaps"]),
        (Event("killed", 11, 12, pid=1), 20, []),
        (Event("killed", 21, 22, pid=1), 20, ["overlaps"]),
        (None, 26, []),
    ],
)
def test_only_a_freeze_past_the_lease_excuses_an_overlap(event, second_at, expected):
    attempts = [ran(end=25, resources=["r"]), ran("b", second_at, pid=2, resources=["q", "r"])]
    assert broken([asked(), asked("b")], attempts, events=[event] if event else []) == expected


def test_tenants_do_not_share_resources():
    other = asked("b", tenant="u", **UNKNOWN)
    assert broken([asked(), other], [ran(resources=["r"]), ran("b", tenant="u", resources=["r"])]) == []


@pytest.mark.parametrize(
    "damage",
    [
        {"audit": []},
        {"records": {"never answered"}},
        {"poison": {"calls:0:1"}, "dead": {"calls:0:1"}},
        {"dead": {"calls:0:1"}},
        {"audit_findings": ["removed: event 3"]},
    ],
)
def test_audit_gaps(damage):
    assert broken([asked(**REFUSED)], **damage) == ["audit gaps"]


def test_tenant_crossings():
    crossing = ["tenant crossings"]
    assert broken([asked(value={"tenant": "u", "intent": "a"})], [ran()]) == crossing
    assert broken([asked(**UNKNOWN)], [ran(tenant="u")]) == crossing
    assert broken([asked(kind="trespass")]) == crossing
    assert broken([asked(**UNKNOWN)], audit=[audited("a", tenant="u")]) == crossing


@pytest.mark.parametrize(
    ("decisions", "unapproved"),
    [([], True), ([("approve", 5)], False), ([("approve", 50)], True), ([("approve", 5), ("deny", 5)], True)],
)
def test_a_held_write_runs_only_after_its_approval(decisions, unapproved):
    decided = [asked(at=at, kind=kind, tool="", call_id=kind) for kind, at in decisions]
    assert broken([asked(), *decided], [ran(tool="pay")]) == ["unapproved writes"] * unapproved


def test_budgets_and_rates():
    budgeted = [asked(name, budget=("run", 2)) for name in "abc"]
    assert broken(budgeted, [ran(name) for name in "abc"]) == ["limits exceeded"]
    for gap, expected in [(1, ["limits exceeded"]), (3, [])]:
        attempts = [ran(name, 10 + gap * number, tool="notify") for number, name in enumerate("abc")]
        assert broken([asked(name) for name in "abc"], attempts) == expected


@pytest.mark.parametrize(
    ("faults", "at", "attempts", "expected"),
    [
        (["executor-killed"], 19, [ran(at=19, end=math.inf)], []),
        (["executor-killed"], 19, [], []),
        (["executor-killed"], 19, [ran(at=19, pid=2)], [NOT_IN_FLIGHT]),
        (["executor-killed"], 10, [ran()], [NOT_IN_FLIGHT]),
        (["executor-killed"], 22, [], [NOT_IN_FLIGHT]),
        (["executor-killed", "redis-emptied"], 22, [], []),
        (["rolling-restart"], 19, [ran(at=19)], ["unknowns caused by a rolling restart"]),
    ],
)
def test_unknowns_that_a_fault_alone_should_not_cause(faults, at, attempts, expected):
    story = {"episodes": [Episode(faults, 20, 40)], "events": [Event("killed", 20, 20.1, pid=1)]}
    assert broken([asked(at=at, **UNKNOWN)], attempts, **story) == expected


def test_calls_flow_again_when_the_slowest_read_after_the_kill_is_answered():
    reads = [asked(at=at, kind="read", answered=answered) for at, answered in [(5, 50), (20, 21), (21, 29)]]
    history = History(8, reads, events=[Event("killed", 20, 20)], episodes=[Episode(["kill"], 20, 40)])
    assert list(seconds_until_flow(history)) == [(["kill"], 9)]


def test_a_fleet_that_refuses_everything_does_not_pass():
    history = History(8, [asked(**REFUSED), asked("b", kind="read", **REFUSED)])
    assert {"only 0 of 1 writes applied", "only 0 of 1 reads succeeded"} < set(vacuous(history))
