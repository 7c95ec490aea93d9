"""The counts of a chaos run, as text."""

from collections import Counter

from tests.chaos.checker import LIMITS, PROMISES, check, seconds_until_flow, vacuous

_CASES_SHOWN = 3


def report(histories):
    """The text, and whether every promise held."""
    checked = [check(history) for history in histories]
    found = {name: [case for each in checked for case in each[name]] for name in PROMISES + LIMITS}
    questions = [question for history in histories for question in history.questions]
    episodes = [episode for history in histories for episode in history.episodes]
    faults = Counter(name for episode in episodes for name in episode.faults)
    handled = sum(len(history.attempts) for history in histories)
    audited = sum(len(history.audit) for history in histories)
    lines = [
        f"{len(questions):,} calls, {handled:,} runs of a write's handler, {audited:,} audit events",
        f"{faults.total()} faults in {len(episodes)} episodes",
        *_counts(sorted(faults.items())),
        "Calls by kind, code and effect",
    ]
    answers = Counter(
        f"{q.kind} {q.code or 'no answer: agent killed' * q.abandoned} {q.effect}" for q in questions
    )
    lines += [f"{count:>9,} {count / len(questions):6.1%}  {name}" for name, count in answers.most_common()]
    unknown = Counter(question.reason for question in questions if question.code == "OUTCOME_UNKNOWN")
    lines += ["Unknown outcomes by reason", *_counts(unknown.most_common())]
    lines.append("Seconds until calls flowed after each SIGKILL of an executor")
    for history in histories:
        lines += [f"{seconds:>9.1f}  {' + '.join(names)}" for names, seconds in seconds_until_flow(history)]
    lines += ["Stated limits", *_counts((name, len(found[name])) for name in LIMITS)]
    lines += ["Violations", *_counts((name, len(found[name])) for name in PROMISES)]
    failures = [f"{name}: {case}" for name in PROMISES for case in found[name][:_CASES_SHOWN]]
    failures += [f"too little happened: {reason}" for history in histories for reason in vacuous(history)]
    return "\n".join([*lines, *failures, "FAILED" if failures else "PASSED"]), not failures


def _counts(pairs):
    return [f"{count:>9,}  {name}" for name, count in pairs]
