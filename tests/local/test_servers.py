"""Starting and stopping the servers of `toolbus dev`."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import redis

from tests.servers import wait_for
from toolbus.local.ports import HOST, is_free
from toolbus.local.servers import Kafka, LocalError, Redis

PARENT = """
import os, select, signal, sys
from toolbus.local.servers import Redis

signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
with Redis(sys.argv[1]) as server:
    print(server.port, server.pid, flush=True)
    # A signal that comes just before a blocking read would be handled only after it.
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
"""


@contextmanager
def parent_of_redis(directory):
    """A process that leads its group, as a terminal's job does."""
    command = [sys.executable, "-c", PARENT, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as parent:
        yield parent, *map(int, parent.stdout.readline().split())


def test_redis_is_durable_and_on_loopback(redis_server):
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as client:
        assert client.config_get("bind", "appendonly", "appendfsync", "maxmemory-policy") == {
            "bind": HOST,
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
        }


def test_a_directory_keeps_its_port_and_data(tmp_path):
    directory = tmp_path / "a dev's directory é"
    with Redis(directory) as first, redis.Redis.from_url(first.url) as client:
        client.set("key", "kept")
    with Redis(directory) as second, redis.Redis.from_url(first.url) as client:
        assert (second.url, client.get("key")) == (first.url, b"kept")


def test_a_port_taken_meanwhile_is_not_mistaken_for_the_server(tmp_path):
    with Redis(tmp_path) as first:
        pass
    with socket.create_server((HOST, first.port)):
        with pytest.raises(LocalError, match=f"taken port {first.port}"):
            first.start()
        with Redis(tmp_path) as second:
            assert second.port != first.port


def test_a_directory_in_use_is_refused_and_its_server_unharmed(tmp_path):
    with Redis(tmp_path) as first:
        with pytest.raises(LocalError, match="already running"):
            Redis(tmp_path).start()
        assert first.answers()
    assert Redis(tmp_path).port == first.port


def test_a_failed_redis_shows_its_log(tmp_path):
    with pytest.raises(LocalError, match=r"(?s)exited with status 1.*appendfsync sometimes"):
        Redis(tmp_path, {"appendfsync": "sometimes"}).start()


def test_a_failed_kafka_shows_the_cause_and_no_stack(tmp_path):
    with pytest.raises(LocalError, match=r"Invalid value many for configuration num\.io\.threads") as error:
        Kafka(tmp_path, properties={"num.io.threads": "many"}).start()
    assert "\tat " not in str(error.value)


def test_a_server_outlives_the_thread_that_started_it(tmp_path):
    server = Redis(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.start).result()
    try:
        assert server.answers()
    finally:
        server.stop()


def test_stop_leaves_no_process_even_of_a_frozen_server(tmp_path):
    with Redis(tmp_path) as server:
        group = os.getpgid(server.pid)
        server.freeze()
    with pytest.raises(ProcessLookupError):
        os.killpg(group, 0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_server_dies_with_a_killed_parent(tmp_path, frozen):
    with parent_of_redis(tmp_path) as (parent, port, pid):
        assert not is_free(port)
        if frozen:
            os.kill(pid, signal.SIGSTOP)
        parent.kill()
    wait_for(lambda: is_free(port), "Redis to end")


def test_ctrl_c_reaches_the_parent_and_not_its_server(tmp_path):
    with parent_of_redis(tmp_path) as (parent, port, _):
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == b"interrupted\n"
        with redis.Redis.from_url(f"redis://{HOST}:{port}") as client:
            # Redis acts on a signal at its next tick, so wait through a few.
            assert client.blpop(["nothing"], timeout=0.3) is None
    assert parent.returncode == 0
    assert is_free(port)
