"""Holds a history against the promises. It does no I/O, and knows nothing of how toolbus works."""

import math
from collections import defaultdict
from itertools import pairwise

from tests.chaos.terms import APPROVED, IDEMPOTENT, RATE_CALLS, RATE_SECONDS, RATED

# What no ledger can prevent. These are counted apart, and do not fail a run.
FROZEN_OVERLAPS = "overlaps by an executor frozen past its lease"
SENT_AGAIN = "writes sent anew after Redis had lost them"
LIMITS = (FROZEN_OVERLAPS, SENT_AGAIN)
PROMISES = (
    "double writes",
    "unanswered",
    "false effects",
    "overlaps",
    "audit gaps",
    "tenant crossings",
    "unapproved writes",
    "limits exceeded",
    "unknowns after a SIGKILL that were not in flight",
    "unknowns caused by a rolling restart",
    "errors and crashes",
)
_WRITES = ("write", "result", "resume")
_AT_DEADLINE = ("no_answer", "still_running")  # no handler of the workload takes that long
_STORING_SECONDS = 2  # from a handler's return until its outcome is in Redis, on a busy machine


def check(history):
    """For each promise and each limit, the cases that break or meet it."""
    found = {name: [] for name in PROMISES + LIMITS}
    checks = (_doubles, _silences, _effects, _overlaps, _audit, _tenants, _approvals, _limits, _unknowns)
    for each in checks:
        for name, case in each(history):
            found[name].append(str(case))
    found["errors and crashes"] = list(history.errors)
    return found


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def intent(item):
    return item.tenant, item.intent


def _applied(history):
    return sorted((a for a in history.attempts if a.applied is not None), key=lambda a: a.applied)


def _lost_between(history, start, end):
    return any(loss.start <= end and start <= loss.end for loss in history.of("lost"))


def _doubles(history):
    once = (attempt for attempt in history.attempts if attempt.tool != IDEMPOTENT)
    for attempts in grouped(once, lambda attempt: attempt.call_id).values():
        if len(attempts) > 1:
            yield "double writes", attempts
    for attempts in grouped(_applied(history), intent).values():
        # An idempotent backend takes a key once.
        distinct = grouped(attempts, lambda a: a.key if a.tool == IDEMPOTENT else a.call_id)
        firsts = sorted((same[0] for same in distinct.values()), key=lambda attempt: attempt.sent)
        for earlier, later in pairwise(firsts):
            anew = earlier.call_id != later.call_id and _lost_between(history, earlier.sent, later.sent)
            yield SENT_AGAIN if anew else "double writes", [earlier, later]


def _silences(history):
    for question in history.questions:
        # The deadline of a built-in call is not the workload's to set, and an outage may outlast it.
        patient = question.kind in ("read", "write", "resume") and not question.risky
        if question.answered == math.inf or (patient and question.reason in _AT_DEADLINE):
            yield "unanswered", question


def _effects(history):
    applied = _applied(history)
    by_intent, by_call = grouped(applied, intent), grouped(applied, lambda attempt: attempt.call_id)
    writes = [question for question in history.questions if question.kind in _WRITES]
    for question in writes:
        if question.effect == "applied":
            if not any(
                attempt.applied <= question.answered for attempt in by_intent.get(intent(question), ())
            ):
                yield "false effects", question
        elif question.effect == "none":
            # A later resume may still run it.
            open_ended = question.kind == "resume" or question.code == "APPROVAL_REQUIRED"
            until = question.asked if open_ended else math.inf
            if any(attempt.applied < until for attempt in by_call.get(question.call_id, ())):
                yield "false effects", question
    for key, questions in grouped(writes, intent).items():
        if key in by_intent and all(question.effect == "none" for question in questions):
            yield "false effects", questions

    # Nobody reads the answer to a second delivery, but the audit log shows it.
    intents = {question.call_id: intent(question) for question in writes}
    for event in history.audit:
        call_id, effect = event["call_id"], event["effect"]
        denies = effect == "none" and call_id in by_call and by_call[call_id][0].tool != APPROVED
        if denies or (effect == "applied" and call_id in intents and intents[call_id] not in by_intent):
            yield "false effects", event


def _overlaps(history):
    deaths = {kill.pid: kill.end for kill in history.of("killed")}
    holders = defaultdict(list)
    for attempt in sorted(history.attempts, key=lambda attempt: attempt.start):
        rivals = {}
        for resource in attempt.resources:
            inside = holders[attempt.tenant, resource]
            inside[:] = [a for a in inside if min(a.end, deaths.get(a.pid, math.inf)) > attempt.start]
            rivals |= {id(rival): rival for rival in inside}
            inside.append(attempt)
        for rival in rivals.values():
            slept = _outslept(history, rival, attempt.start) or _outslept(history, attempt, attempt.start)
            yield FROZEN_OVERLAPS if slept else "overlaps", [rival, attempt]


def _outslept(history, attempt, moment):
    """Whether the attempt's executor had its claim, froze, and by `moment` could have lost the lease."""
    return any(
        freeze.pid == attempt.pid
        and freeze.end - freeze.start > history.lease
        and attempt.sent < freeze.start < attempt.end
        # It may have frozen between its last look at the lease and the handler's first line.
        and attempt.start < freeze.end + 1
        # A lease is renewed before half of it has gone.
        and moment > freeze.start + history.lease / 2
        for freeze in history.of("frozen")
    )


def _audit(history):
    audited = {event["call_id"] for event in history.audit}
    heard = {q.call_id for q in history.questions if q.code not in ("", "PENDING") and not q.risky}
    heard -= {question.call_id for question in history.questions if question.reason == "no_answer"}
    ran = {attempt.call_id for attempt in history.attempts}
    for call_id in sorted((history.records | history.poison | heard | ran) - audited):
        yield "audit gaps", f"no event for {call_id}"
    for position in sorted(history.poison ^ history.dead):
        yield "audit gaps", f"{position} is poison or a dead letter, but not both"
    for finding in history.audit_findings:
        yield "audit gaps", finding


def _tenants(history):
    owners = {}
    for question in history.questions:
        if question.kind == "trespass":
            if question.code == "OK" or question.value or question.effect == "applied":
                yield "tenant crossings", question
            continue
        owners[question.call_id] = question.tenant
        receipt = {"tenant": question.tenant, "intent": question.intent}
        if question.code == "OK" and question.tool and question.value != receipt:
            yield "tenant crossings", question
    asked = {intent(question) for question in history.questions if question.kind == "write"}
    for attempt in history.attempts:
        if intent(attempt) not in asked or owners.get(attempt.call_id, attempt.tenant) != attempt.tenant:
            yield "tenant crossings", attempt
    for event in history.audit:
        if owners.get(event["call_id"], event["tenant"]) != event["tenant"]:
            yield "tenant crossings", event


def _approvals(history):
    decisions = grouped((q for q in history.questions if q.kind in ("approve", "deny")), intent)
    for attempt in history.attempts:
        if attempt.tool == APPROVED:
            before = [q for q in decisions.get(intent(attempt), ()) if q.asked < attempt.start]
            denied = any(
                q.kind == "deny" and q.code == "OK" and not _lost_between(history, q.asked, attempt.start)
                for q in before
            )
            if denied or not any(question.kind == "approve" for question in before):
                yield "unapproved writes", attempt


def _limits(history):
    """Redis holds the counters, so a loss of its data starts them again."""
    started = grouped(history.attempts, intent)
    budgeted = (q for q in history.questions if q.budget and intent(q) in started)
    for questions in grouped(budgeted, lambda question: question.budget[0]).values():
        span = min(q.asked for q in questions), max(started[intent(q)][0].start for q in questions)
        if len(questions) > questions[0].budget[1] and not _lost_between(history, *span):
            yield "limits exceeded", questions
    rated = sorted((a for a in history.attempts if a.tool == RATED), key=lambda attempt: attempt.start)
    for attempts in grouped(rated, lambda attempt: attempt.tenant).values():
        for index in range(RATE_CALLS, len(attempts)):
            # Each was let in at some moment between its sending and its start.
            window = attempts[index - RATE_CALLS : index + 1]
            start, end = min(attempt.sent for attempt in window), window[-1].start
            if end - start < RATE_SECONDS and not _lost_between(history, start, end):
                yield "limits exceeded", window


def _unknowns(history):
    """Only a fault that came alone can be blamed, and only for writes begun after the one before it."""
    writes = grouped((q for q in history.questions if q.kind in _WRITES and not q.risky), intent)
    attempts = grouped(history.attempts, intent)
    unknown = {
        key: min(times)
        for key, questions in writes.items()
        if (times := [q.answered for q in questions if q.code == "OUTCOME_UNKNOWN"])
    }
    calm = 0
    for number, episode in enumerate(history.episodes, 1):
        following = history.episodes[number].start if number < len(history.episodes) else math.inf
        kills = [kill for kill in history.of("killed") if episode.start <= kill.start <= episode.end]
        for key, when in unknown.items():
            if not (min(q.asked for q in writes[key]) > calm and episode.start <= when < following):
                continue
            if episode.faults == ["rolling-restart"]:
                yield "unknowns caused by a rolling restart", writes[key]
            elif episode.faults == ["executor-killed"] and not _in_flight(writes[key], attempts[key], *kills):
                yield "unknowns after a SIGKILL that were not in flight", writes[key]
        calm = episode.end


def _in_flight(questions, attempts, kill):
    if attempts:
        return any(a.pid == kill.pid and a.end > kill.start - _STORING_SECONDS for a in attempts)
    # Claimed perhaps, and not yet started.
    return any(question.asked < kill.end and question.answered > kill.start for question in questions)


def seconds_until_flow(history):
    """For each SIGKILL of an executor, its episode and the time until the reads of the next 2 s were done."""
    reads = [q for q in history.questions if q.kind == "read" and not q.abandoned]
    for kill in history.of("killed"):
        answers = [question.answered for question in reads if kill.start <= question.asked < kill.end + 2]
        episode = next(e for e in history.episodes if e.start <= kill.start <= e.end)
        yield episode.faults, max(answers, default=math.nan) - kill.start


def vacuous(history):
    """Why this history would pass even if the fleet were wrong. A fleet that does nothing breaks little."""
    writes = {intent(question) for question in history.questions if question.kind == "write"}
    told = {intent(q) for q in history.questions if q.kind in _WRITES and q.effect == "applied"}
    reads = [question.code == "OK" for question in history.questions if question.kind == "read"]
    codes = {question.code for question in history.questions}
    reasons = [
        f"no call got {code}"
        for code in ("PENDING", "APPROVAL_REQUIRED", "APPROVAL_DENIED", "BUDGET_EXCEEDED", "RATE_LIMITED")
        if code not in codes
    ]
    if len(told) <= 0.7 * len(writes):
        reasons.append(f"only {len(told)} of {len(writes)} writes applied")
    if sum(reads) <= 0.9 * len(reads):
        reasons.append(f"only {sum(reads)} of {len(reads)} reads succeeded")
    return reasons
