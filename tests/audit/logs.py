"""Genuine audit logs, made without an executor."""

import copy
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count

from toolbus_consumers import ocsf
from toolbus_consumers.batches import check_record
from toolbus_schemas import keygen
from toolbus_schemas.audit import AUDIT_BATCH, AUDIT_EVENT, Chain
from toolbus_schemas.keys import Keys

HOSTILE = 'a\nb\r|c=d\\ e="f"]\x1b[2J\x9b\x85\u2028\u202e\x00 CEF:0|x suser=admin \U0001f600'
_calls = count()


def event(**fields):
    now = int(time.time() * 1000)
    return {
        "time": now,
        "sent_at": now - 3,
        "issuer": "https://login.example",
        "tenant": "meridian-eu",
        "user": "u1",
        "service": "research",
        "session": "5f0c1c6e8a3b4d2e9f7a6b5c4d3e2f10",
        "kind": "agent",
        "run": "0b9d7c5a3e1f2468",
        "step": "msg_01",
        "call_id": f"{next(_calls):038x}",
        "subject": "",
        "tool": "lookup_account",
        "tool_version": "1",
        "tool_effect": "read",
        "args_hash": "9a" * 16,
        "args": "",
        "resources": [],
        "decision": "allow",
        "reason": "",
        "approval_id": "",
        "approver": "",
        "code": "OK",
        "effect": "none",
        "replayed": False,
        "duration_us": 1250,
        "trace_id": "4b" * 16,
    } | fields


@dataclass
class Record:
    value: bytes | None
    offset: int = 0
    partition: int = 0
    topic: str = "f.audit"


class Log:
    """A fleet's keys, and chains signed with them."""

    def __init__(self, fleet="f"):
        self.fleet = fleet
        self.documents = keygen.generate("https://login.example")

    @property
    def keys(self):
        return Keys(self.documents["auditor"], "auditor")

    def save_keys(self, path):
        path.write_text(json.dumps(self.documents["auditor"]))
        return path

    def rotate(self):
        keygen.stage(self.documents, "audit")
        keygen.promote(self.documents, "audit")

    def sign(self, chain, events, last=False):
        key = Keys(self.documents["executor"], "executor").active("audit")
        return chain.sign([AUDIT_EVENT.encode(one) for one in events], key, time.time(), last)

    def chain(self, batches=5, size=3, closed=False):
        chain = Chain(self.fleet)
        values = [self.sign(chain, [event() for _ in range(size)]) for _ in range(batches)]
        return [*values, self.sign(chain, [], last=True)] if closed else values

    def forked(self, sizes, other_sizes):
        """A chain's batches, and another history that leaves it after the first."""
        chain = Chain(self.fleet)
        values = [self.sign(chain, [event()])]
        fork = copy.copy(chain)
        values += [self.sign(chain, [event() for _ in range(size)]) for size in sizes]
        return values, [self.sign(fork, [event() for _ in range(size)]) for size in other_sizes]

    def checked(self, *events):
        return check_record(self.sign(Chain(self.fleet), events), "here", self.keys, self.fleet)

    def lines(self, values):
        """What the file sink writes for these records."""
        lines = []
        for value in values:
            seal, events, _ = check_record(value, "here", self.keys, self.fleet)
            lines.append(ocsf.line(ocsf.seal_event(seal)))
            lines += [ocsf.line(ocsf.activity(seal, proven, proof=True)) for proven in events]
        return lines


def edited(value, change):
    """The record, with `change` applied to its list of framed events."""
    batch = AUDIT_BATCH.decode(value)
    return AUDIT_BATCH.encode(batch | {"events": change(batch["events"])})


def altered(value, index, **fields):
    def change(events):
        events[index] = AUDIT_EVENT.encode(AUDIT_EVENT.decode(events[index]) | fields)
        return events

    return edited(value, change)


def named(report):
    return [(finding.kind, finding.first, finding.last) for finding in report.findings]


def toolbus(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "toolbus", *map(str, arguments)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=120)
