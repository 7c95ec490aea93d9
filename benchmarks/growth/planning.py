"""From what one call costs, what a fleet needs. Arithmetic only."""

from collections.abc import Mapping
from dataclasses import dataclass

from toolbus_schemas.topics import CALL_PARTITIONS, REPLICATION

RATES = (1000, 100_000, 1_000_000)

# Something has to be fixed before anything can run out. This is a small production fleet.
REFERENCE = (
    f"{CALL_PARTITIONS} executor processes (the default partitions), three brokers with 8 cores, "
    "100 MB/s and 4 TB each, and one Redis primary with 32 GB"
)
_SUPPLY = {
    "executor cores": CALL_PARTITIONS,
    "Kafka cores": 3 * 8,
    "Kafka writes, MB/s": 3 * 100,
    "Kafka disk, TB": 3 * 4,
    "Redis cores": 1,
    "Redis memory, GB": 32,
}


@dataclass(frozen=True)
class Stored:
    """Bytes that each call leaves behind, and for how long."""

    size: float
    seconds: float


@dataclass(frozen=True)
class Cost:
    cpu_us: Mapping[str, float]  # by process
    kafka: Mapping[str, Stored]  # by topic, for one copy
    redis: Mapping[str, Stored]  # by kind of key


def needs(cost: Cost, rate: float) -> dict[str, float]:
    """For `rate` calls a second, day and night, with every core fully used."""

    def cores(role: str) -> float:
        return rate * cost.cpu_us[role] / 1e6

    def held(stores: Mapping[str, Stored]) -> float:
        return rate * sum(stored.size * stored.seconds for stored in stores.values())

    return {
        "client cores": cores("client"),
        "executor cores": cores("server"),
        # Measured on one broker. This takes each further copy to cost as much as the first.
        "Kafka cores": REPLICATION * cores("kafka"),
        "Kafka writes, MB/s": REPLICATION * rate * sum(stored.size for stored in cost.kafka.values()) / 1e6,
        "Kafka disk, TB": REPLICATION * held(cost.kafka) / 1e12,
        "Redis cores": cores("redis"),
        "Redis memory, GB": held(cost.redis) / 1e9,
    }


def ceilings(cost: Cost) -> dict[str, float]:
    """The calls a second at which each resource of the reference fleet runs out, the first one first."""
    each = needs(cost, 1)
    rates = {name: supply / each[name] for name, supply in _SUPPLY.items() if each[name]}
    return dict(sorted(rates.items(), key=lambda item: item[1]))
