"""The names of a fleet's topics and groups, how the topics are set up, and who may touch them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# No dots, so that no fleet's or service's name can reach into another's topics. Use with `fullmatch`.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
NAME_RULE = "1 to 63 letters, digits, '-' or '_', starting with a letter or digit"

# A fleet can keep this many executor processes busy. More partitions mean smaller batches.
CALL_PARTITIONS = 12
# Each client follows one partition, picked at random, and must skip the results of those that share it.
RESULT_PARTITIONS = 16
# Each executor process keeps its chain on one partition.
AUDIT_PARTITIONS = 4
REPLICATION = 3

_HOUR = 3600
_DAY = 24 * _HOUR


def calls(fleet: str) -> str:
    return f"{fleet}.calls"


def results(fleet: str, service: str) -> str:
    return f"{fleet}.results.{service}"


def audit(fleet: str) -> str:
    return f"{fleet}.audit"


def dead(fleet: str) -> str:
    return f"{fleet}.dead"


def executor_group(fleet: str) -> str:
    return f"{fleet}.executors"


def audit_group(fleet: str, sink: str) -> str:
    return f"{fleet}.audit.{sink}"


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    retention_seconds: int

    def configs(self, replication: int) -> dict[str, str]:
        return {
            "cleanup.policy": "delete",
            "retention.ms": str(self.retention_seconds * 1000),
            # Kafka deletes only closed segments, and by default keeps one open for a week.
            "segment.ms": str(min(self.retention_seconds, _DAY) * 1000),
            # With three copies, an acknowledged record is on two brokers and one may be down.
            "min.insync.replicas": "2" if replication >= 3 else "1",
        }


def results_topic(name: str) -> Topic:
    """Only a waiting client reads a result here; a later one asks the fleet."""
    return Topic(name, RESULT_PARTITIONS, _HOUR)


def plan(fleet: str, services: Iterable[str] = (), partitions: int = CALL_PARTITIONS) -> list[Topic]:
    """Every topic of the fleet. `partitions` is that of the calls topic."""
    return [
        # No call runs after a day, but one that waits through a longer outage must still be audited.
        Topic(calls(fleet), partitions, 3 * _DAY),
        Topic(audit(fleet), AUDIT_PARTITIONS, 30 * _DAY),
        Topic(dead(fleet), 1, 14 * _DAY),
        *(results_topic(results(fleet, service)) for service in _checked(services)),
    ]


@dataclass(frozen=True)
class Acl:
    """One permission. Kafka lets whoever may read or write a resource describe it too."""

    principal: str
    operation: Literal["Read", "Write"]
    resource: Literal["topic", "group"]
    name: str
    pattern: Literal["literal", "prefixed"] = "literal"


def acls(fleet: str, services: Iterable[str] = ()) -> list[Acl]:
    """The least permissions of the executors, the audit reader and each agent service."""
    executor, auditor = f"{fleet}-executor", f"{fleet}-auditor"
    rules = [
        Acl(executor, "Read", "topic", calls(fleet)),
        Acl(executor, "Read", "group", executor_group(fleet)),
        Acl(executor, "Write", "topic", results(fleet, ""), "prefixed"),
        Acl(executor, "Write", "topic", audit(fleet)),
        Acl(executor, "Write", "topic", dead(fleet)),
        Acl(auditor, "Read", "topic", audit(fleet)),
        Acl(auditor, "Read", "topic", dead(fleet)),
        Acl(auditor, "Read", "group", audit_group(fleet, ""), "prefixed"),
    ]
    for service in _checked(services):
        agent = f"{fleet}-agent-{service}"
        rules.append(Acl(agent, "Write", "topic", calls(fleet)))
        rules.append(Acl(agent, "Read", "topic", results(fleet, service)))
    return rules


def _checked(services: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(services))
    for name in names:
        if not NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot name a service: use {NAME_RULE}.")
    return names
