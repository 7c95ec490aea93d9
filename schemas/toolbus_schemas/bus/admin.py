"""Making a fleet's topics, and looking at topics and groups."""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from aiokafka.protocol.admin import CreatePartitionsRequest, CreateTopicsRequest, DescribeConfigsRequest

from toolbus_schemas import topics
from toolbus_schemas.bus import BusError, Undeliverable, codes
from toolbus_schemas.bus.cluster import EARLIEST, LATEST, Cluster, Lane, Unavailable, patiently, refusal
from toolbus_schemas.bus.membership import Membership
from toolbus_schemas.bus.progress import Checkpoint, Progress
from toolbus_schemas.settings import KafkaSettings

_ADMIN_SECONDS = 30
_ADMIN = Lane("admin", _ADMIN_SECONDS + 5, repeatable=False)
_LOOK_SECONDS = 10
_TOPIC_RESOURCE = 2


@dataclass(frozen=True)
class Applied:
    name: str
    partitions: int
    change: Literal["created", "grown", "unchanged"]


@dataclass(frozen=True)
class TopicState:
    name: str
    # Why the topic cannot be used, with the remedy. The other fields are then empty.
    problem: str | None = None
    partitions: int = 0
    replication: int = 0
    leaderless: int = 0
    under_replicated: int = 0
    # Empty without the DescribeConfigs permission, which no role needs for its work.
    configs: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GroupState:
    # For each partition, the end of the finished prefix; 0 if nothing was committed.
    committed: dict[int, int]
    # Records that the group has not committed as finished.
    lag: int


async def apply_topics(
    settings: KafkaSettings,
    services: Iterable[str] = (),
    partitions: int | None = None,
    replication: int | None = None,
) -> list[Applied]:
    """Make the topics that are missing, and return once all have leaders.

    A topic that exists keeps its configuration; only the calls topic grows, to `partitions` if given.
    Unless `replication` is given, a new topic has three copies, or one on each broker if there are fewer.
    """
    plan = topics.plan(settings.fleet, services, partitions or topics.CALL_PARTITIONS)
    calls = topics.calls(settings.fleet)
    async with aclosing(Cluster(settings)) as cluster:
        created = await create_topics(cluster, plan, replication)
        applied = []
        for topic in plan:
            count = await _ready(cluster, topic.name)
            if topic.name == calls and partitions and count < partitions:
                growth = CreatePartitionsRequest([(calls, (partitions, None))], _ADMIN_SECONDS * 1000, False)
                await _change(cluster, growth)
                applied.append(Applied(calls, await _ready(cluster, calls, partitions), "grown"))
            else:
                applied.append(
                    Applied(topic.name, count, "created" if topic.name in created else "unchanged")
                )
        return applied


async def create_topics(
    cluster: Cluster, plan: Sequence[topics.Topic], replication: int | None = None
) -> list[str]:
    """Make those that are missing, wait for their leaders, and return their names."""
    layouts = await cluster.layouts(topic.name for topic in plan)
    missing = [topic for topic in plan if not layouts[topic.name].leaders]
    if not missing:
        return []
    copies = replication or min(topics.REPLICATION, len(cluster.brokers))
    wanted = [(t.name, t.partitions, copies, (), list(t.configs(copies).items())) for t in missing]
    request = CreateTopicsRequest(wanted, _ADMIN_SECONDS * 1000, False)
    created = await patiently(partial(_change, cluster, request, copies), _ADMIN.seconds)
    for topic in missing:
        await _ready(cluster, topic.name)
    return created


async def describe_topics(settings: KafkaSettings, names: Sequence[str]) -> list[TopicState]:
    """The state of each topic, in the order given. Raises `BusError` if Kafka cannot be used."""
    async with aclosing(Cluster(settings)) as cluster:
        metadata = await cluster.metadata(names)
        described = await cluster.ask(
            DescribeConfigsRequest([(_TOPIC_RESOURCE, name, None) for name in names])
        )
    configs = {name: {entry[0]: entry[1] for entry in entries} for *_, name, entries in described.resources}
    states = {
        name: TopicState(
            name,
            problem=refusal(name, code),
            partitions=len(parts),
            replication=min((len(replicas) for _, _, _, replicas, *_ in parts), default=0),
            leaderless=sum(leader < 0 for _, _, leader, *_ in parts),
            under_replicated=sum(len(in_sync) < len(replicas) for _, _, _, replicas, in_sync, *_ in parts),
            configs=configs.get(name, {}),
        )
        for code, name, _, parts in metadata.topics
    }
    return [states[name] for name in names]


async def describe_group(settings: KafkaSettings, topic: str, group: str) -> GroupState:
    """How far a group has come in a topic. It does not join the group."""

    async def look(cluster: Cluster) -> GroupState:
        leaders = await cluster.leaders(topic)
        committed = await Membership(cluster, topic, group, settings.kafka_session_seconds).committed(leaders)
        starts, ends = [await cluster.offsets(topic, leaders, at) for at in (EARLIEST, LATEST)]
        lag = sum(_lag(committed[number], starts[number], ends[number]) for number in leaders)
        return GroupState({number: committed[number].offset for number in sorted(leaders)}, lag)

    async with aclosing(Cluster(settings)) as cluster:
        await cluster.metadata([])
        return await patiently(partial(look, cluster), _LOOK_SECONDS)


def _lag(committed: Checkpoint, start: int, end: int) -> int:
    progress = Progress(committed)
    progress.skip([(0, start)])
    return progress.lag(end)


async def _change(cluster: Cluster, request: Any, copies: int = 1) -> list[str]:
    """The topics that the request changed. Any broker passes it on to the controller."""
    response = await cluster.send(cluster.nearest, request, _ADMIN)
    for name, code, message in response.topic_errors:
        if code == codes.TOPIC_FORBIDDEN:
            raise BusError(f"Kafka denies making or changing {name}. Use an administrator's credentials.")
        if code not in (codes.NONE, codes.TOPIC_EXISTS):
            # The controller may have fenced, for a moment, a broker that was listed just now.
            passing = code == codes.INVALID_REPLICATION and copies <= len(cluster.brokers)
            cause = message or codes.name(code)
            raise (Unavailable if passing else BusError)(f"Kafka refused the topic {name}: {cause}")
    return [name for name, code, _ in response.topic_errors if code == codes.NONE]


async def _ready(cluster: Cluster, topic: str, at_least: int = 1) -> int:
    """Wait until each partition's leader serves it, and return their number."""

    async def count() -> int:
        try:
            leaders = await cluster.leaders(topic)
        except Undeliverable as error:
            # Brokers hear of a new topic a moment after it is made.
            raise Unavailable(str(error)) from None
        if len(leaders) < at_least:
            raise Unavailable(f"The new partitions of {topic} have not appeared.")
        return len(await cluster.offsets(topic, leaders, LATEST))

    return await patiently(count, _ADMIN_SECONDS)
