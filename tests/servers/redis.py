"""Redis on the chosen back end: alone, under Sentinel, or as a cluster."""

import shutil
from abc import abstractmethod
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from pathlib import Path

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.servers.backend import runner
from tests.servers.waiting import wait_for
from toolbus.local import servers
from toolbus.local.node import Service, start_together
from toolbus.local.ports import HOST, free_port

# Quick, yet longer than a busy two-core machine keeps a healthy node waiting.
DOWN_AFTER_MS = 1500
REPLICATION = {"repl-diskless-sync-delay": 0}


def wait_for_redis(condition, what):
    return wait_for(condition, what, ignoring=redis.RedisError)


def promote(request, promoted):
    """Ask for a failover until one happens: Redis may refuse one, or give it up, soon after the last."""

    def attempt():
        request()
        return wait_for(promoted, "a promotion", seconds=10, ignoring=redis.RedisError)

    wait_for(attempt, "a replica to be promoted", ignoring=(redis.RedisError, TimeoutError))


class RedisNode(servers.Redis):
    def __init__(self, directory, config=None):
        super().__init__(directory, config, runner=runner())

    def command(self, *words):
        """Run one command, and return its reply unparsed."""
        with redis.Redis.from_url(self.url, decode_responses=True, protocol=2, socket_timeout=5) as client:
            client.response_callbacks.clear()
            return client.execute_command(*words)

    def is_primary(self):
        return self.command("ROLE")[0] == "master"

    def follows(self, primary):
        return self.command("ROLE")[:4] == ["slave", HOST, primary.port, "connected"]

    def empty(self):
        """Lose every key and keep running."""
        self.command("FLUSHALL", "SYNC")

    def wipe(self):
        """Crash and lose the disk: the next start has no keys."""
        self.kill()
        shutil.rmtree(self.directory / "appendonlydir", ignore_errors=True)
        (self.directory / "dump.rdb").unlink(missing_ok=True)

    def fill(self):
        """Refuse with OOM whatever needs memory, until `unfill` or a restart."""
        self.command("CONFIG", "SET", "maxmemory", 1)

    def unfill(self):
        self.command("CONFIG", "SET", "maxmemory", 0)


class Deployment(Service):
    """What every kind of Redis offers. `nodes` are those that hold data; `url` is what toolbus takes."""

    nodes = sentinels = ()

    @abstractmethod
    def primary(self, key=""):
        """Return the node that takes writes for `key`. If that node is down, wait for its successor."""

    def healthy(self):
        return all(node.answers() for node in self.nodes)

    def wait_healthy(self):
        """Wait until every node is back in its place, so that another may be lost."""
        wait_for_redis(self.healthy, f"{self.url} to be healthy")

    def start(self):
        """Start every node that is down, and wait until the whole is healthy."""
        try:
            start_together(self.nodes)
            self.join()
            self.wait_healthy()
        except BaseException:
            self.kill()
            raise

    def join(self):
        """Make one deployment of the started nodes."""

    def stop(self):
        self.kill()  # Every write is already on disk.

    def kill(self):
        for node in (*self.sentinels, *self.nodes):
            node.kill()

    def awake(self):
        return [node for node in self.nodes if node.awake]

    def empty(self):
        for node in self.awake():
            if node.is_primary():
                node.empty()

    def fill(self):
        for node in self.awake():
            node.fill()

    def unfill(self):
        for node in self.awake():
            node.unfill()

    def wait_replicated(self, key=""):
        """Wait until a replica has all that the primary of `key` has now."""
        primary = self.primary(key)
        offset = primary.command("ROLE")[1]
        wait_for_redis(lambda: any(int(at) >= offset for *_, at in primary.command("ROLE")[2]), "a replica")

    @contextmanager
    def lagging(self, key=""):
        """Keep from the replicas what the primary of `key` does in this block, and then kill it."""
        primary = self.primary(key)
        replicas = [node for node in self.awake() if node.follows(primary)]
        for replica in replicas:
            replica.freeze()
        try:
            primary.command("CLIENT", "KILL", "TYPE", "replica")
            yield
            primary.kill()
        finally:
            for replica in replicas:
                replica.thaw()

    def _awake_at(self, port):
        return next((node for node in self.awake() if node.port == int(port)), None)


class Standalone(Deployment):
    def __init__(self, directory, config=None):
        self.nodes = [RedisNode(directory, config)]
        self.url = self.nodes[0].url

    def primary(self, key=""):
        return self.nodes[0]


class Sentinel(Deployment):
    name = "toolbus"

    def __init__(self, directory, replicas=1, sentinels=3, config=None):
        config = REPLICATION | (config or {})
        first = RedisNode(Path(directory, "node-0"), config)
        following = config | {"replicaof": f"{HOST} {first.port}"}
        self.nodes = [
            first,
            *(RedisNode(Path(directory, f"node-{n + 1}"), following) for n in range(replicas)),
        ]
        watching = dict.fromkeys(["appendonly", "appendfsync", "maxmemory-policy", "save"]) | {
            "sentinel monitor": f"{self.name} {HOST} {first.port} {sentinels // 2 + 1}",
            "sentinel down-after-milliseconds": f"{self.name} {DOWN_AFTER_MS}",
            "sentinel failover-timeout": f"{self.name} {2 * DOWN_AFTER_MS}",
        }
        self.sentinels = [RedisNode(Path(directory, f"sentinel-{n}"), watching) for n in range(sentinels)]
        for sentinel in self.sentinels:
            sentinel.arguments.append("--sentinel")
        self.url = f"redis+sentinel://{','.join(node.address for node in self.sentinels)}/{self.name}"
        self._joined = False

    def join(self):
        if not self._joined:
            # A sentinel that misses a replica at its start looks again only after 10 s.
            wait_for_redis(lambda: self._all_follow(self.nodes[0]), "the replicas to connect")
            self._joined = True
        start_together(self.sentinels)

    def primary(self, key=""):
        return wait_for_redis(self._agreed_primary, "the sentinels to agree on a primary")

    def failover(self, key=""):
        """Have a replica promoted while the primary still runs, and return it."""
        old = self.primary()
        sentinel = next(node for node in self.sentinels if node.awake)
        request = partial(sentinel.command, "SENTINEL", "FAILOVER", self.name)
        promote(request, lambda: self._agreed_primary() not in (None, old))
        return self.primary()

    def healthy(self):
        primary = self._agreed_primary()
        return primary and self._all_follow(primary) and all(map(self._sees_all, self.sentinels))

    def _all_follow(self, primary):
        return primary.is_primary() and all(node is primary or node.follows(primary) for node in self.nodes)

    def _agreed_primary(self):
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.name)
        ports = {node.command(*question)[1] for node in self.sentinels if node.awake}
        return self._awake_at(ports.pop()) if len(ports) == 1 else None

    def _sees_all(self, sentinel):
        def flags(kind):
            peers = sentinel.command("SENTINEL", kind, self.name)
            return [peer[peer.index("flags") + 1] for peer in peers]

        expected = ["slave"] * (len(self.nodes) - 1) + ["sentinel"] * (len(self.sentinels) - 1)
        return flags("REPLICAS") + flags("SENTINELS") == expected


class Cluster(Deployment):
    """Three primaries, each with `replicas` replicas."""

    SHARDS = 3

    def __init__(self, directory, replicas=0, config=None):
        shared = REPLICATION | {
            "cluster-enabled": "yes",
            "cluster-node-timeout": DOWN_AFTER_MS,
            "cluster-replica-validity-factor": 0,
            **(config or {}),
        }
        self.nodes = [
            RedisNode(Path(directory, f"node-{n}"), shared | {"cluster-port": free_port()})
            for n in range(self.SHARDS * (1 + replicas))
        ]
        self.url = f"redis+cluster://{','.join(node.address for node in self.nodes)}"
        self._shards = [self.nodes[n :: self.SHARDS] for n in range(self.SHARDS)]
        self._joined = False

    def join(self):
        if self._joined:
            return
        for number, (primary, *_) in enumerate(self._shards):
            slots = self._slots(number)
            primary.command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            primary.command("CLUSTER", "ADDSLOTSRANGE", slots[0], slots[-1])
        for node, other in combinations(self.nodes, 2):
            node.command("CLUSTER", "MEET", HOST, other.port, other.config["cluster-port"])
        for primary, *replicas in self._shards:
            for replica in replicas:
                follow = partial(replica.command, "CLUSTER", "REPLICATE", primary.command("CLUSTER", "MYID"))
                wait_for_redis(follow, "a replica to meet its primary")
        self._joined = True

    def primary(self, key=""):
        return wait_for_redis(lambda: self._agreed_primary(self._shard_of(key)), f"a primary for {key!r}")

    def failover(self, key=""):
        """Have a replica of the primary of `key` promoted while that still runs, and return it."""
        old, shard = self.primary(key), self._shard_of(key)
        candidates = [node for node in self._shards[shard] if node.awake and node is not old]
        if not candidates:
            raise RuntimeError(f"The primary of {key!r} has no replica that is awake.")
        request = partial(candidates[0].command, "CLUSTER", "FAILOVER")
        promote(request, lambda: self._agreed_primary(shard) not in (None, old))
        return self.primary(key)

    def healthy(self):
        for number, shard in enumerate(self._shards):
            primary = self._agreed_primary(number)
            if not (primary and all(node is primary or node.follows(primary) for node in shard)):
                return False
        return all(map(self._sees_all, self.nodes))

    def _slots(self, shard):
        total = REDIS_CLUSTER_HASH_SLOTS
        return range(total * shard // self.SHARDS, total * (shard + 1) // self.SHARDS)

    def _shard_of(self, key):
        return next(n for n in range(self.SHARDS) if key_slot(key.encode()) in self._slots(n))

    def _agreed_primary(self, shard):
        def owner(node):
            if "cluster_state:ok" not in node.command("CLUSTER", "INFO"):
                return None
            owners = {first: port for first, _, (_, port, *_), *_ in node.command("CLUSTER", "SLOTS")}
            return self._awake_at(owners[self._slots(shard)[0]])

        owners = set(map(owner, self.awake()))
        return owners.pop() if len(owners) == 1 else None

    def _sees_all(self, node):
        flags = [
            line.split()[2].removeprefix("myself,") for line in node.command("CLUSTER", "NODES").splitlines()
        ]
        return sorted(flags) == ["master"] * self.SHARDS + ["slave"] * (len(self.nodes) - self.SHARDS)
