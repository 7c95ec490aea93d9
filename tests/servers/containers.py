"""Servers in containers, through testcontainers.

Brokers, sentinels and cluster nodes hand out addresses that must work for both their peers and the tests,
so containers share the host's network. Docker Desktop needs host networking switched on.
"""

import os
import signal
import time

from docker.errors import APIError
from testcontainers.core.container import DockerContainer

from toolbus.local.programs import KAFKA_VERSION


class ContainerRunner:
    """Needs of an image only `java` with jars in /opt/kafka/libs, or `redis-server`."""

    def kafka(self, arguments, directory):
        image = os.environ.get("TEST_KAFKA_IMAGE") or f"apache/kafka:{KAFKA_VERSION}"
        return Container(image, "java", ["-cp", "/opt/kafka/libs/*", *arguments], directory)

    def redis(self, arguments, directory):
        return Container(
            os.environ.get("TEST_REDIS_IMAGE") or "redis:8", "redis-server", arguments, directory
        )


class Container:
    """One run of a server. Its configuration and data are on the host, so a restart is a new container."""

    def __init__(self, image, program, arguments, directory):
        self._container = DockerContainer(
            image,
            command=list(arguments),
            volumes=[(str(directory), "/data", "rw")],
            entrypoint=[program],
            working_dir="/data",
            network_mode="host",
            user=f"{os.getuid()}:{os.getgid()}",
        ).__enter__()  # Unlike start(), this removes a container that was created but cannot run.
        self._handle = self._container.get_wrapped_container()

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while True:
            self._handle.reload()
            state = self._handle.attrs["State"]
            if not state["Running"]:
                return state["ExitCode"]
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.1)

    def send(self, number):
        try:
            self._handle.kill(number.name)
        except APIError:
            if self.wait(1) is None:
                raise

    def output(self):
        return self._handle.logs().decode(errors="replace")

    def close(self):
        # Podman's forced removal starts with SIGTERM, which is no crash.
        self.send(signal.SIGKILL)
        self._container.stop()
