"""Kafka on the chosen back end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from tests.servers.backend import runner
from tests.servers.waiting import wait_for
from toolbus.local import servers


class Kafka(servers.Kafka):
    """One broker, or three with three copies of which two must be in sync.

    A node's `start` needs a quorum, so with two of three down, call `start` on the cluster.
    """

    def __init__(self, directory, brokers=1, properties=None, **options):
        super().__init__(directory, brokers, properties, runner=runner(), **options)

    def leader(self, topic, partition=0):
        """Return the node that leads a partition, once one that is awake does."""

        def find():
            leaders = {each["partition"]: each["leader"] for each in self.partitions(topic)}
            return next((n for n in self.nodes if n.awake and n.id == leaders.get(partition)), None)

        return wait_for(find, f"a leader of {topic}-{partition}", ignoring=(KafkaError, TimeoutError))

    def wait_healthy(self):
        """Wait until every copy of every partition is in sync, so that another broker may be lost."""

        def healthy():
            return all(node.answers() for node in self.nodes) and all(
                each["leader"] >= 0 and set(each["isr"]) == set(each["replicas"])
                for each in self.partitions()
            )

        wait_for(healthy, "Kafka's copies to be in sync", ignoring=(KafkaError, TimeoutError))

    def partitions(self, *topics):
        """Describe the partitions of these topics, or of all."""

        async def describe():
            awake = [node.address for node in self.nodes if node.awake]
            admin = AIOKafkaAdminClient(bootstrap_servers=awake, request_timeout_ms=2000)
            try:
                await admin.start()
                return await admin.describe_topics(list(topics) or None)
            finally:
                await admin.close()

        with ThreadPoolExecutor(1) as pool:  # The caller's thread may have a loop of its own.
            described = pool.submit(asyncio.run, describe()).result()
        return [partition for topic in described for partition in topic["partitions"]]
