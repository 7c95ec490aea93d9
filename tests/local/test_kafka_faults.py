"""Each fault does to Kafka what its name says, on whichever back end is chosen."""

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tests.servers import Kafka, wait_for


async def create_topic(kafka):
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
    await admin.start()
    try:
        await admin.create_topics([NewTopic("events", 1, kafka.replication)])
    finally:
        await admin.close()


async def send(node, value):
    async with AIOKafkaProducer(bootstrap_servers=node.address, enable_idempotence=True) as producer:
        await producer.send_and_wait("events", value)


async def read(node, count):
    async with AIOKafkaConsumer(
        "events", bootstrap_servers=node.address, auto_offset_reset="earliest"
    ) as topic:
        return [(await topic.getone()).value for _ in range(count)]


async def test_three_brokers_outlive_a_killed_leader_and_a_frozen_one(tmp_path):
    with Kafka(tmp_path, brokers=3) as kafka:
        await create_topic(kafka)
        first = kafka.leader("events")
        await send(first, b"before")

        first.kill()
        second = kafka.leader("events")
        assert second is not first
        await send(second, b"after")
        first.start()
        kafka.wait_healthy()
        assert len(kafka.partitions("events")[0]["isr"]) == 3

        second.freeze()
        wait_for(lambda: second.live_brokers() == 0, "silence")
        second.thaw()
        kafka.wait_healthy()
        assert await read(first, 2) == [b"before", b"after"]
