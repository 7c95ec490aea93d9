"""What Kafka's ACLs let this user do with a topic. Metadata says so from version 8, which aiokafka lacks."""

from collections.abc import Iterable
from contextlib import aclosing
from typing import Any

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

from toolbus_schemas.bus import codes
from toolbus_schemas.bus.cluster import Cluster
from toolbus_schemas.settings import KafkaSettings

_BITS = {"Read": 1 << 3, "Write": 1 << 4}
_TEXT, _NODES = String("utf-8"), Array(Int32)
_PARTITIONS = Array(
    ("code", Int16),
    *((name, Int32) for name in ("number", "leader", "epoch")),
    *((name, _NODES) for name in ("replicas", "in_sync", "offline")),
)


class _Answer(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    SCHEMA = Schema(
        ("throttle_ms", Int32),
        ("brokers", Array(("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster", _TEXT),
        ("controller", Int32),
        (
            "topics",
            Array(
                ("code", Int16),
                ("name", _TEXT),
                ("internal", Boolean),
                ("parts", _PARTITIONS),
                ("may", Int32),
            ),
        ),
    )


class _Question(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _Answer
    SCHEMA = Schema(
        ("topics", Array(_TEXT)), ("create", Boolean), ("of_cluster", Boolean), ("of_topics", Boolean)
    )

    def prepare(self, versions: Any) -> Any:
        return self


async def permissions(settings: KafkaSettings, topics: Iterable[str]) -> dict[str, set[str]]:
    """Which of Read and Write each topic allows, existing or not. Left out if the broker does not say."""
    async with aclosing(Cluster(settings)) as cluster:
        answer = await cluster.ask(_Question(list(topics), False, False, True))
    return {
        name: {operation for operation, bit in _BITS.items() if may & bit}
        for code, name, _, _, may in answer.topics
        if may >= 0 or code == codes.TOPIC_FORBIDDEN
    }
