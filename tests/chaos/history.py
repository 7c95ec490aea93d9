"""What happened in a chaos run, as plain data. All times are Unix seconds of one machine."""

import math
import os
from dataclasses import dataclass, field

import orjson


@dataclass(slots=True)
class Question:
    """One thing that an agent service asked of the fleet, and the answer if it got one."""

    kind: str  # read, write, result, resume, approve, deny, or trespass: an ask about another tenant's call
    tenant: str
    intent: str  # what the agent wants done once, however often it asks
    asked: float
    tool: str = ""
    service: str = ""
    risky: bool = False  # the workload itself may make this one unknown, or let its deadline pass
    budget: tuple[str, int] | None = None  # its run, and the calls that the run may make
    answered: float = math.inf
    call_id: str = ""
    code: str = ""
    effect: str = ""
    reason: str = ""
    value: dict | None = None
    abandoned: bool = False  # its agent service was killed first


@dataclass(slots=True)
class Attempt:
    """One run of a write's handler, as the backend saw it."""

    tenant: str
    intent: str
    tool: str
    call_id: str
    key: str
    pid: int
    start: float
    sent: float
    resources: list[str] = field(default_factory=list)
    applied: float | None = None
    end: float = math.inf


@dataclass(slots=True)
class Event:
    """Something that a fault did: `killed` or `frozen` to an executor, or `lost` to Redis's data."""

    kind: str
    start: float
    end: float
    pid: int = 0


@dataclass(slots=True)
class Episode:
    """Faults that came together, until every call that they held up had its answer."""

    faults: list[str]
    start: float
    end: float


@dataclass
class History:
    lease: float = 8
    questions: list[Question] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    # The audit log: its genuine events, what the verifier found, and the ids that it has to hold.
    audit: list[dict] = field(default_factory=list)
    audit_findings: list[str] = field(default_factory=list)
    records: set[str] = field(default_factory=set)
    poison: set[str] = field(default_factory=set)
    dead: set[str] = field(default_factory=set)
    # Processes that ended unasked, and errors that toolbus logged about itself.
    errors: list[str] = field(default_factory=list)

    def of(self, kind):
        return [event for event in self.events if event.kind == kind]


class Journal:
    """A file that many processes append to. A line is one write, so a SIGKILL leaves all of it or none."""

    def __init__(self, path):
        self.path = path
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._read = 0

    def add(self, *fields):
        os.write(self._file, orjson.dumps(fields) + b"\n")

    def news(self):
        """The lines since the last time."""
        with self.path.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        self._read += sum(map(len, lines)) + len(lines)
        return [orjson.loads(line) for line in lines]

    def close(self):
        os.close(self._file)
