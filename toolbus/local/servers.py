"""Kafka and Redis on loopback: their configuration, and how to tell that they are ready."""

import socket
import struct
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from toolbus.local.node import START_SECONDS, LocalRunner, Node, Runner, Service, start_together
from toolbus.local.ports import HOST
from toolbus.local.process import LocalError, Process, finish
from toolbus.local.programs import Progress, quiet

__all__ = ["Broker", "Kafka", "LocalError", "Redis"]

QUICK_COMPILER = "-XX:TieredStopAtLevel=1"
JAVA_OPTIONS = ["-Xmx512m", "-XX:-UsePerfData", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]

# Metadata v4 with no client id, about no topics. The reply counts the live brokers in bytes 12 to 16.
METADATA_REQUEST = struct.pack(">ihhihi?", 15, 3, 4, 0, -1, 0, False)


class Redis(Node):
    """One Redis that loses no acknowledged write and evicts nothing.

    `config` adds or replaces lines of redis.conf; a value of None removes one.
    """

    def __init__(
        self,
        directory: Path | str,
        config: Mapping[str, object] | None = None,
        *,
        progress: Progress = quiet,
        runner: Runner | None = None,
    ) -> None:
        super().__init__("Redis", directory, ports=1)
        self.url = f"redis://{self.address}"
        self.runner = runner or LocalRunner(progress)
        self.config = {
            "bind": HOST,
            "port": self.port,
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
            "save": '""',
            # The ledger churns, so by default Redis would spend a fifth of its CPU rewriting the log.
            "auto-aof-rewrite-min-size": "512mb",
            "auto-aof-rewrite-percentage": 300,
            **(config or {}),
        }
        self.arguments = ["redis.conf"]
        self._written = ""

    def spawn(self) -> Process:
        text = "".join(f"{name} {value}\n" for name, value in self.config.items() if value is not None)
        # Sentinel records each node's role in this file, and a restart must keep that.
        if text != self._written:
            (self.directory / "redis.conf").write_text(text)
            self._written = text
        return self.runner.redis(self.arguments, self.directory)

    def answers(self) -> bool:
        return _ask(self.port, b"PING\r\n", 5) in (b"+PONG", b"-NOAU")


class Kafka(Service):
    """A cluster whose nodes are both broker and controller. Three brokers keep three copies of everything.

    `properties` adds or replaces lines of server.properties. `listeners` opens a further port for each
    security protocol named, such as SASL_PLAINTEXT; `format_arguments` can give it users (`--add-scram`).
    `full_compiler` is faster after minutes of load, and slower until then.
    """

    def __init__(
        self,
        directory: Path | str,
        brokers: int = 1,
        properties: Mapping[str, object] | None = None,
        *,
        listeners: Sequence[str] = (),
        format_arguments: Sequence[str] = (),
        full_compiler: bool = False,
        progress: Progress = quiet,
        runner: Runner | None = None,
    ) -> None:
        if brokers < 1:
            raise ValueError(f"Kafka needs at least one broker, not {brokers}.")
        self.directory = Path(directory).absolute()
        self.runner = runner or LocalRunner(progress)
        self.properties = dict(properties or {})
        self.listeners = ["PLAINTEXT", *listeners]
        self.format_arguments = format_arguments
        self.java_options = JAVA_OPTIONS if full_compiler else [*JAVA_OPTIONS, QUICK_COMPILER]
        self.replication = min(brokers, 3)
        self.nodes = [Broker(self, number) for number in range(1, brokers + 1)]
        self.bootstrap = self.bootstrap_for("PLAINTEXT")

    def bootstrap_for(self, listener: str) -> str:
        return ",".join(node.addresses[listener] for node in self.nodes)

    def start(self) -> None:
        start_together(self.nodes)

    def stop(self) -> None:
        if len(self.nodes) == 1:
            self.nodes[0].stop()
        else:  # The last broker would wait for a quorum that has gone. Kafka recovers its logs at the start.
            self.kill()

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def tool(self, main_class: str, *arguments: str) -> str:
        """Run one of Kafka's tools, such as org.apache.kafka.tools.AclCommand, and return its output."""
        command = [*JAVA_OPTIONS, main_class, "--bootstrap-server", self.bootstrap, *arguments]
        return finish(main_class, LocalRunner(tools=True).kafka(command, self.directory), START_SECONDS)


class Broker(Node):
    def __init__(self, cluster: Kafka, number: int) -> None:
        listeners = [*cluster.listeners, "CONTROLLER"]
        super().__init__(f"Kafka broker {number}", cluster.directory / f"broker-{number}", len(listeners))
        self.id = number
        self.addresses = {name: f"{HOST}:{port}" for name, port in zip(listeners, self.ports, strict=True)}
        self._cluster = cluster

    def properties(self) -> dict[str, object]:
        cluster = self._cluster
        protocols = {name: name for name in cluster.listeners} | {"CONTROLLER": "PLAINTEXT"}
        return {
            "process.roles": "broker,controller",
            "node.id": self.id,
            "controller.quorum.voters": ",".join(
                f"{node.id}@{node.addresses['CONTROLLER']}" for node in cluster.nodes
            ),
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.listener.names": "CONTROLLER",
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "default.replication.factor": cluster.replication,
            "min.insync.replicas": cluster.replication // 2 + 1,
            "offsets.topic.replication.factor": cluster.replication,
            "offsets.topic.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 8 * 2**20,
            # It shares a few cores and one disk, so more threads would only hand work to each other.
            "num.network.threads": 1,
            "num.io.threads": 1,
            # Without these two, a broker takes 12 s to come back from SIGKILL.
            "broker.session.timeout.ms": 3000,
            "broker.heartbeat.interval.ms": 500,
            **cluster.properties,
        }

    def spawn(self) -> Process:
        cluster = self._cluster
        text = "".join(f"{name}={value}\n" for name, value in self.properties().items())
        (self.directory / "server.properties").write_text(text)
        if not (self.directory / "data/meta.properties").exists():
            identity = uuid.uuid5(uuid.NAMESPACE_URL, cluster.directory.as_uri())
            cluster_id = urlsafe_b64encode(identity.bytes).decode().rstrip("=")
            tool = [
                "kafka.tools.StorageTool",
                "format",
                f"--cluster-id={cluster_id}",
                "-c",
                "server.properties",
            ]
            arguments = [*JAVA_OPTIONS, QUICK_COMPILER, *tool, *cluster.format_arguments]
            finish(f"Formatting {self.name}", cluster.runner.kafka(arguments, self.directory), START_SECONDS)
        arguments = [*cluster.java_options, "kafka.Kafka", "server.properties"]
        return cluster.runner.kafka(arguments, self.directory)

    def answers(self) -> bool:
        # A topic can be created only when there is a broker for each of its copies.
        expected = sum(node.awake for node in self._cluster.nodes)
        return self.live_brokers() >= max(expected, 1)

    def live_brokers(self) -> int:
        """Ask this broker how many it knows to be alive; 0 if it does not answer."""
        return int.from_bytes(_ask(self.port, METADATA_REQUEST, 16)[12:])


def _ask(port: int, request: bytes, size: int) -> bytes:
    """Return the first `size` bytes of a server's reply, or none if there is no reply."""
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1) as connection:
        connection.sendall(request)
        with connection.makefile("rb") as reply:
            return reply.read(size)
    return b""
