"""The faults. Each takes the stack and a seeded generator, and returns once it has repaired the damage."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from tests.chaos.stack import PARTITIONS, POISON, REDIS, together
from tests.servers import wait_for
from toolbus_executor.ledger import key_prefix
from toolbus_schemas import topics
from toolbus_schemas.bus import BusError

_COPY = b"copy"


@dataclass(frozen=True)
class Fault:
    name: str
    target: str  # faults on one target never come together
    inject: Callable
    modes: tuple[str, ...]
    brokers: int


FAULTS: dict[str, Fault] = {}


def fault(target, modes=tuple(REDIS), brokers=1):
    def register(inject):
        name = inject.__name__.replace("_", "-")
        FAULTS[name] = Fault(name, target, inject, modes, brokers)
        return inject

    return register


def outage(stack, random):
    """Shorter than a lease at times, and longer at others."""
    time.sleep(stack.options.lease * random.choice([0.2, 0.5, 1.2]))


@fault("executors")
def executor_killed(stack, random):
    executor = random.choice(stack.executors)
    with stack.noting("killed", executor.child.pid):
        executor.kill()
    time.sleep(random.uniform(0, 2))
    executor.start()


@fault("executors")
def executor_frozen(stack, random):
    child = random.choice(stack.executors).child
    with stack.noting("frozen", child.pid):
        child.send(signal.SIGSTOP)
        time.sleep(stack.options.lease * random.uniform(1.2, 1.6))
        child.send(signal.SIGCONT)


@fault("executors")
def rolling_restart(stack, random):
    """As Kubernetes does it: once a new one is ready, an old one drains while the next starts."""
    old, stack.executors = stack.executors, [stack.new_executor() for _ in stack.executors]
    stack.executors[0].start()
    for leaving, coming in zip(old, stack.executors[1:], strict=False):
        together(leaving.stop, coming.start)
    old[-1].stop()


@fault("executors")
def scaled_out_and_in(stack, random):
    more = [stack.new_executor() for _ in range(2)]
    together(*(executor.start for executor in more))
    time.sleep(1)
    everyone = random.sample(stack.executors + more, len(stack.executors) + 2)
    stack.executors = everyone[2:]
    together(*(executor.stop for executor in everyone[:2]))


@fault("executors")
def offsets_rewound(stack, random):
    async def rewind():
        partitions = [TopicPartition(topics.calls(stack.fleet), number) for number in range(PARTITIONS)]
        consumer = AIOKafkaConsumer(
            bootstrap_servers=stack.kafka.bootstrap,
            group_id=topics.executor_group(stack.fleet),
            enable_auto_commit=False,
        )
        try:
            await consumer.start()
            consumer.assign(partitions)
            await consumer.commit(dict.fromkeys(partitions, 0))
        finally:
            await consumer.stop()
        return True

    # Kafka lets an outsider set a group's offsets only while the group is empty.
    together(*(executor.stop for executor in stack.executors))
    wait_for(lambda: asyncio.run(rewind()), "a rewind", ignoring=(KafkaError, asyncio.CancelledError))
    together(*(executor.start for executor in stack.executors))


@fault("kafka")
def kafka_killed(stack, random):
    stack.kafka.kill()
    stack.kafka.start()
    stack.kafka.wait_healthy()


@fault("kafka")
def kafka_frozen(stack, random):
    for node in stack.kafka.nodes:
        node.freeze()
    outage(stack, random)
    for node in stack.kafka.nodes:
        node.thaw()
    stack.kafka.wait_healthy()


@fault("kafka", brokers=3)
def kafka_leader_lost(stack, random):
    partition = (topics.calls(stack.fleet), random.randrange(PARTITIONS))
    stack.kafka.leader(*partition).kill()
    stack.kafka.leader(*partition)
    stack.kafka.start()
    stack.kafka.wait_healthy()


@fault("redis", modes=("standalone",))
def redis_killed(stack, random):
    stack.redis.kill()
    outage(stack, random)
    stack.redis.start()


@fault("redis", modes=("standalone",))
def redis_wiped(stack, random):
    with stack.noting("lost"):
        stack.redis.primary().wipe()
    outage(stack, random)
    stack.redis.start()


@fault("redis")
def redis_emptied(stack, random):
    with stack.noting("lost"):
        stack.redis.empty()


@fault("redis")
def redis_full(stack, random):
    stack.redis.fill()
    outage(stack, random)
    stack.redis.unfill()


@fault("redis", modes=("sentinel", "cluster"))
def redis_failed_over(stack, random):
    with stack.noting("lost"):
        stack.redis.failover(key_prefix(stack.fleet, random.randrange(64)))
    stack.redis.wait_healthy()


@fault("redis", modes=("sentinel", "cluster"))
def redis_primary_lost(stack, random):
    """Its replica is half a second behind."""
    key = key_prefix(stack.fleet, random.randrange(64))
    with stack.noting("lost"), stack.redis.lagging(key):
        time.sleep(0.5)
    stack.redis.primary(key)
    stack.redis.start()


@fault("redis", modes=("standalone",))
def redis_replies_dropped(stack, random):
    for _ in range(10):
        before = stack.proxy.dropped
        stack.proxy.drop_next_reply(random.choice([b'"claim",', b'"finish",', b'"locks"']))
        wait_for(lambda before=before: stack.proxy.dropped > before, "a reply to be dropped", 180)


@fault("records")
def records_duplicated(stack, random):
    """Half of the copies go to other partitions, where a second executor races the first."""
    _meddle(stack, random, _COPY, lambda value: value)


@fault("records")
def records_poisoned(stack, random):
    def spoil(value):
        forged = value[:-1] + bytes([value[-1] ^ 1])
        return random.choice([b"", random.randbytes(200), value[: len(value) // 2], forged])

    _meddle(stack, random, POISON, spoil)


def _meddle(stack, random, key, change):
    """Publish again, changed, the next calls that appear."""
    topic = topics.calls(stack.fleet)

    async def meddle():
        async with AsyncExitStack() as opened:
            publisher = await stack.bus.publisher()
            opened.push_async_callback(publisher.close)
            tail = await stack.bus.tail(topic)
            opened.push_async_callback(tail.close)
            sent, ends = [], time.monotonic() + 5
            while len(sent) < 100 and time.monotonic() < ends:
                for record in await tail.fetch(64):
                    if record.key not in (_COPY, POISON):
                        partition = random.choice([record.partition, random.randrange(PARTITIONS)])
                        sent.append(publisher.send(topic, partition, key, change(record.value)))
            return sent and all([await delivery for delivery in sent])

    wait_for(lambda: asyncio.run(meddle()), "calls to copy", 180, ignoring=BusError)


@fault("agents")
def agent_killed(stack, random):
    agent = random.choice(stack.agents)
    agent.kill()
    agent.start()
