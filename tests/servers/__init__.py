"""Real servers with faults, as local processes or as containers.

TEST_BACKEND is `local` (the default) or `containers`; TEST_KAFKA_IMAGE and TEST_REDIS_IMAGE replace the
official images. Both back ends run the configuration of `toolbus dev`.

Each server is a context manager with `.nodes`, and each node has `kill`, `freeze`, `thaw`, `stop` and
`start`. These block, so async tests call them through `asyncio.to_thread`.
"""

from tests.servers.backend import backend_name
from tests.servers.kafka import Kafka
from tests.servers.proxy import Proxy
from tests.servers.redis import Cluster, RedisNode, Sentinel, Standalone
from tests.servers.waiting import wait_for

__all__ = ["Cluster", "Kafka", "Proxy", "RedisNode", "Sentinel", "Standalone", "backend_name", "wait_for"]
