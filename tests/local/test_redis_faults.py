"""Each fault does to Redis what its name says, on whichever back end is chosen."""

import pytest
import redis

from tests.servers import Cluster, Proxy, Sentinel, Standalone, wait_for


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    with Standalone(tmp_path_factory.mktemp("standalone")) as server:
        yield server


@pytest.fixture
def node(standalone):
    standalone.start()
    standalone.empty()
    standalone.primary().command("SET", "key", "kept")
    return standalone.primary()


def test_killed_redis_keeps_its_port_and_data(node):
    node.kill()
    with pytest.raises(redis.ConnectionError):
        node.command("PING")
    node.start()
    assert node.command("GET", "key") == "kept"


def test_wiped_redis_comes_back_empty(node):
    node.wipe()
    node.start()
    assert node.command("DBSIZE") == 0


def test_frozen_redis_is_silent_until_thawed(node):
    node.freeze()
    wait_for(lambda: not node.answers(), "silence")
    assert node.running
    node.thaw()
    assert node.command("GET", "key") == "kept"


def test_emptied_redis_has_no_keys(standalone, node):
    standalone.empty()
    assert node.command("DBSIZE") == 0


def test_full_redis_refuses_writes_and_evicts_nothing(standalone, node):
    standalone.fill()
    with pytest.raises(redis.OutOfMemoryError):
        node.command("SET", "other", 1)
    standalone.unfill()
    assert node.command("SET", "other", 1) == "OK"
    assert node.command("GET", "key") == "kept"


def test_proxy_drops_one_reply_after_the_command_ran(node):
    with Proxy(node.port) as proxy, redis.Redis.from_url(proxy.url) as client:
        proxy.drop_next_reply(b"INCR")
        assert client.get("key") == b"kept"
        with pytest.raises(redis.ConnectionError):
            client.incr("count")
        assert (client.incr("count"), proxy.dropped) == (2, 1)


def test_proxy_cuts_open_connections(node):
    with Proxy(node.port) as proxy, redis.Redis.from_url(proxy.url) as client:
        listener = client.pubsub()
        listener.subscribe("news")
        assert listener.get_message(timeout=30)["type"] == "subscribe"
        proxy.cut()
        with pytest.raises(redis.ConnectionError):
            listener.get_message(timeout=30)
        assert client.get("key") == b"kept"


def write_and_replicate(primary, key, replicas):
    with redis.Redis.from_url(primary.url, socket_timeout=60) as client:
        client.set(key, "kept")
        assert client.wait(replicas, 30_000) == replicas


def test_sentinel_fails_over_when_forced_and_when_the_primary_dies(tmp_path):
    with Sentinel(tmp_path, replicas=2) as server:
        first = server.primary()
        write_and_replicate(first, "key", replicas=2)
        second = server.failover()
        first.kill()
        (third,) = set(server.nodes) - {first, second}
        wait_for(lambda: third.follows(second), "the last replica to follow", ignoring=redis.RedisError)
        second.kill()
        assert server.primary() is third
        assert third.is_primary()
        assert third.command("GET", "key") == "kept"


def test_cluster_fails_over_when_forced_and_when_a_primary_dies(tmp_path):
    with Cluster(tmp_path, replicas=1) as server:
        assert len({server.primary(key) for key in "abc"}) == 3
        first = server.primary("a")
        write_and_replicate(first, "a", replicas=1)
        second = server.failover("a")
        assert second is not first
        server.wait_healthy()
        second.kill()
        assert server.primary("a") is first
        server.start()
        assert second.follows(first)
        assert first.command("GET", "a") == "kept"
