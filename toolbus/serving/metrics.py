"""The metrics, named once for both OTLP and Prometheus. No label has a value that a model can choose."""

from collections import defaultdict

from toolbus_schemas.metrics import Family

from .board import Board
from .tally import Row, added

UNREGISTERED = "(unregistered)"  # stands for every name that a model made up, and can be no tool's


def families(board: Board) -> list[Family]:
    tally, statuses = board.tally(), board.statuses()
    calls: dict[tuple[str, ...], float] = {}
    rows: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
    for (tool, code), row in tally.calls.items():
        calls[tool or UNREGISTERED, str(code)] = sum(row[:-1])
        rows[tool or UNREGISTERED,].append(row)

    def gauge(name: str, description: str, value: int) -> Family:
        return Family(name, "gauge", description, {(): value})

    return [
        Family("toolbus.calls", "counter", "Answers given.", calls, ("tool", "code")),
        Family(
            "toolbus.call.duration",
            "histogram",
            "From taking a call to answering it.",
            {tool: added(*parts) for tool, parts in rows.items()},
            ("tool",),
        ),
        Family("toolbus.ledger.duration", "histogram", "One batch to Redis and back.", {(): tally.ledger}),
        Family(
            "toolbus.rejected.records",
            "counter",
            "Records that could not be decoded or authenticated.",
            {(reason,): count for reason, count in tally.rejections.items()},
            ("reason",),
        ),
        Family("toolbus.process.restarts", "counter", "Processes that were replaced.", {(): tally.restarts}),
        gauge("toolbus.ready", "1 if the readiness probe passes.", int(not board.not_ready())),
        gauge("toolbus.calls.in_flight", "Calls waiting or running.", sum(s.in_flight for s in statuses)),
        gauge("toolbus.lag", "Unfinished calls in this executor's partitions.", sum(s.lag for s in statuses)),
        gauge(
            "toolbus.unknown.outcomes",
            "Unsettled writes, in the whole fleet.",
            max((status.unknown_outcomes for status in statuses), default=0),
        ),
        gauge(
            "toolbus.waiting.approvals",
            "Undecided approval requests, in the whole fleet.",
            max((status.waiting_approvals for status in statuses), default=0),
        ),
    ]
