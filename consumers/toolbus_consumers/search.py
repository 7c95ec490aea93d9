"""Finding events on the audit topic, and showing them."""

import heapq
import math
import re
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from toolbus_consumers.batches import check_record, position
from toolbus_consumers.findings import Finding
from toolbus_schemas import topics
from toolbus_schemas.audit import AuditEvent, event_id
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS
from toolbus_schemas.keys import KeyFile
from toolbus_schemas.settings import AuditSettings
from toolbus_schemas.text import visible

# How many of the latest matches are remembered, so that a redelivered call is shown once.
REMEMBERED = 100_000
# A record is stamped by its executor's clock a moment after its events.
_SLACK_SECONDS = 60
_AGO = re.compile(r"(\d{1,9})([smhd])", re.IGNORECASE)
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Query:
    fields: Mapping[str, str] = field(default_factory=dict)  # all must be equal
    call: str | None = None  # the call itself, and later calls about it
    since: float | None = None
    until: float | None = None

    def matches(self, event: AuditEvent) -> bool:
        for name, value in self.fields.items():
            if cast(Mapping[str, Any], event)[name] != value:
                return False
        return (
            self.call in (None, event["call_id"], event["subject"], event["approval_id"].partition(".")[0])
            and (self.since is None or event["time"] >= self.since * 1000)
            and (self.until is None or event["time"] < self.until * 1000)
        )


def parse_time(text: str, now: float) -> float:
    """Unix seconds, from an age such as 15m or from an ISO 8601 time, which is UTC unless it says so."""
    if ago := _AGO.fullmatch(text):
        return now - int(ago[1]) * _UNIT_SECONDS[ago[2].lower()]
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f'"{visible(text)}" is not a time: write 90s, 15m, 2h, 7d, 2030-01-31 or 2030-01-31T09:30Z.'
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


async def matching(
    settings: AuditSettings, query: Query, on_finding: Callable[[Finding], None], follow: bool = False
) -> AsyncGenerator[list[AuditEvent]]:
    """Genuine events only, each once."""
    keys = KeyFile(settings.auditor_keys, "auditor")
    seen: OrderedDict[str, None] = OrderedDict()
    since = None if query.since is None else query.since - _SLACK_SECONDS
    # That a result was not delivered is told after its deadline, under the time of its answer.
    last = math.inf if query.until is None else query.until + MAX_DEADLINE_SECONDS + 2 * _SLACK_SECONDS
    async with aclosing(KafkaBus(settings).scan(topics.audit(settings.fleet), since, follow)) as scan:
        async for records in scan:
            for record in records:
                if record.timestamp > last * 1000:
                    continue
                checked = check_record(record.value, position(record), keys.current(), settings.fleet)
                for finding in checked.findings:
                    on_finding(finding)
                events = []
                for proven in checked.events:
                    if query.matches(proven.event) and (name := event_id(proven.event)) not in seen:
                        seen[name] = None
                        events.append(proven.event)
                        if len(seen) > REMEMBERED:
                            seen.popitem(last=False)
                if events:
                    yield events


async def latest(found: AsyncIterable[list[AuditEvent]], limit: int) -> tuple[list[AuditEvent], int]:
    """The last `limit` events by time, oldest first, and how many there were in all."""
    heap: list[tuple[int, int, AuditEvent]] = []
    count = 0
    async for events in found:
        for event in events:
            count += 1
            (heapq.heappush if len(heap) < limit else heapq.heappushpop)(heap, (event["time"], count, event))
    return [event for *_, event in sorted(heap)], count


def iso(milliseconds: int) -> str:
    try:
        return (_EPOCH + timedelta(milliseconds=milliseconds)).isoformat(timespec="milliseconds")[:-6] + "Z"
    except OverflowError:
        return str(milliseconds)


HEADINGS = ("TIME", "TENANT", "USER", "RUN", "TOOL", "CODE", "EFFECT", "CALL", "NOTES")


def row(event: AuditEvent) -> list[str]:
    who = [event["tenant"], event["user"], event["run"]]
    return [iso(event["time"]), *_cells(*who, event["tool"], event["code"], event["effect"]), *_ending(event)]


def timeline(events: Sequence[AuditEvent]) -> list[str]:
    """The events of a run, under a heading for each session that has used its id."""
    sessions: dict[tuple[str, str, str, str, str], list[AuditEvent]] = {}
    for event in events:
        who = (event["run"], event["user"], event["tenant"], event["service"], event["session"])
        sessions.setdefault(who, []).append(event)
    lines = []
    for who, own in sessions.items():
        start = own[0]["time"]
        lines.append("Run {} of {} in {}, through {}, session {}, from {}".format(*_cells(*who), iso(start)))
        rounds = {
            step: str(n) for n, step in enumerate(dict.fromkeys(e["step"] for e in own if e["step"]), 1)
        }
        rows = [
            [
                f"+{(event['time'] - start) / 1000:.3f}s",
                *_cells(rounds.get(event["step"], ""), event["tool"], event["code"], event["effect"]),
                f"{event['duration_us'] / 1000:.1f}ms",
                *_ending(event),
            ]
            for event in own
        ]
        lines += table([("AT", "ROUND", "TOOL", "CODE", "EFFECT", "TOOK", "CALL", "NOTES"), *rows])
    return lines


def table(rows: Iterable[Sequence[str]], widths: Sequence[int] = ()) -> list[str]:
    """One line a row, however narrow the terminal, so that `grep` works."""
    rows = list(rows)
    widths = widths or [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def _cells(*texts: str) -> list[str]:
    # With its spaces in sight, a made-up name cannot pass for several columns.
    return [visible(text.replace(" ", "\\x20").replace("\u3000", "\\u3000"), 64) or "-" for text in texts]


def _ending(event: AuditEvent) -> list[str]:
    notes = {
        "decision": event["decision"] if event["decision"] != "allow" else "",
        "reason": event["reason"],
        "replayed": "yes" if event["replayed"] else "",
        "approver": event["approver"],
        "about": event["subject"],
    }
    words = [f"{name}={_cells(text)[0]}" for name, text in notes.items() if text]
    if event["args"]:
        words.append(f"args={visible(event['args'])}")
    return [*_cells(event["call_id"]), " ".join(words)]
