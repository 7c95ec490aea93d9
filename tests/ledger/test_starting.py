"""Which Redis an executor starts on: it must not forget, and it may want TLS and a restricted user."""

import datetime
from contextlib import suppress

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.fleet import until
from tests.ledger.shop import open_shop
from tests.servers import Cluster, RedisNode, Sentinel, Standalone
from toolbus.local.ports import HOST, free_port
from toolbus.serving.store import check_store
from toolbus_executor.ledger.store import FAILURES, open_store
from toolbus_schemas.settings import ExecutorSettings, SettingsError

FORGETFUL = {"appendonly": "no"}
ACL = "~shop-* +@read +@write -@dangerous +eval +evalsha +time +info"
CLUSTER_ACL = f"{ACL} +cluster|slots +command"


def store_of(url, **more):
    return open_store(ExecutorSettings.load(kafka=f"{HOST}:1", executor_keys="unused", redis=url, **more))


async def check(url, fleet="shop-1", **more):
    store = store_of(url, **more)
    try:
        await check_store(store, fleet)
    finally:
        await store.close()


async def test_toolbus_run_refuses_a_redis_that_forgets_and_names_each_setting(fleet, tmp_path):
    with Standalone(tmp_path / "redis", FORGETFUL | {"maxmemory-policy": "allkeys-lru"}) as redis:
        ran = await fleet.command("run", "examples.meridian.tools:tools", TOOLBUS_REDIS=redis.url)
    assert ran.returncode == 2
    assert "appendonly yes" in ran.stderr and "maxmemory-policy noeviction" in ran.stderr


async def test_a_cluster_with_neither_aof_nor_replicas_is_refused(tmp_path):
    with Cluster(tmp_path, config=FORGETFUL) as redis, pytest.raises(SettingsError, match="appendonly yes"):
        await check(redis.url)


async def test_a_lone_server_is_no_cluster_and_no_sentinel(redis_server):
    for url in (f"redis+cluster://{redis_server.address}", f"redis+sentinel://{redis_server.address}/main"):
        with pytest.raises(SettingsError, match="a lone server takes neither"):
            await check(url)


async def test_a_user_who_cannot_keep_the_ledger_is_refused(tmp_path):
    with Standalone(tmp_path) as redis:
        for lack in ("resetkeys ~other:*", "-@write", "-evalsha", "-info"):
            redis.primary().command("ACL", "SETUSER", "u", *f"reset on >pw {ACL} {lack}".split())
            with pytest.raises(SettingsError, match=r"Allow this user .* the keys shop-1:\*"):
                await check(redis.url, redis_username="u", redis_password="pw")


async def test_under_sentinel_a_replica_stands_in_for_the_aof(tmp_path):
    with Sentinel(tmp_path, sentinels=1, config=FORGETFUL) as redis:
        await check(redis.url)
        with pytest.raises(SettingsError, match="no primary named other"):
            await check(redis.url.replace("/toolbus", "/other"))
        redis.nodes[1].kill()
        with pytest.raises(SettingsError, match="add a replica"):
            await check(redis.url)


async def test_a_replica_is_refused(tmp_path):
    with Standalone(tmp_path) as redis:
        redis.primary().command("REPLICAOF", HOST, free_port())
        with pytest.raises(SettingsError, match="is a replica"):
            await check(redis.url)


async def test_a_database_number_needs_select(tmp_path):
    with Standalone(tmp_path, {"user": f"toolbus on >pw {ACL} +select"}) as redis:
        await check(f"redis://toolbus:pw@{HOST}:{redis.primary().port}/2")


async def test_unusable_tls_files_are_named(tmp_path):
    issued, cert, key = trustme.CA().issue_cert("executor"), tmp_path / "cert.pem", tmp_path / "key.pem"
    issued.cert_chain_pems[0].write_to_path(cert)
    key.write_bytes(
        serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"phrase"),
        )
    )
    for files in ({}, {"redis_key_file": key}):
        with pytest.raises(SettingsError, match="TOOLBUS_REDIS_KEY_FILE the unencrypted key"):
            await check(f"rediss://{HOST}:1", redis_cert_file=cert, **files)
    with pytest.raises(SettingsError, match="TOOLBUS_REDIS_CA_FILE must hold"):
        await check(f"rediss://{HOST}:1", redis_ca_file=key)


def secure(node, authority, config):
    """Add a port with mutual TLS, and give its address. The plain one stays, for the test's own commands."""
    node.directory.mkdir(parents=True)
    authority.cert_pem.write_to_path(node.directory / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(node.directory / "node.pem")
    files = {"tls-ca-cert-file": "ca.pem", "tls-cert-file": "node.pem", "tls-key-file": "node.pem"}
    node.config |= {"tls-port": free_port(), **files, **config}
    return f"{HOST}:{node.config['tls-port']}"


@pytest.fixture(params=["standalone", "sentinel", "cluster"])
def secured(request, tmp_path):
    """A deployment, its URL, and the other settings that it takes."""
    authority, kind = trustme.CA(), request.param
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("executor").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    expired = authority.issue_cert("executor", not_after=datetime.datetime(2020, 1, 1))
    expired.private_key_and_cert_chain_pem.write_to_path(tmp_path / "expired.pem")
    settings = {"redis_ca_file": tmp_path / "ca.pem", "redis_cert_file": tmp_path / "client.pem"}
    settings |= {"redis_username": "toolbus", "redis_password": "p@ss/word"}
    redis = (Cluster if kind == "cluster" else Standalone)(tmp_path / "redis")
    user = {"user": f"toolbus on >p@ss/word {CLUSTER_ACL if kind == 'cluster' else ACL}"}
    addresses = [secure(node, authority, user) for node in redis.nodes]
    url = f"rediss{'+cluster' * (kind == 'cluster')}://{','.join(addresses)}"
    with redis:
        if kind != "sentinel":
            yield redis, url, settings
            return
        sentinel = RedisNode(tmp_path / "sentinel", dict.fromkeys(["appendonly", "appendfsync", "save"]))
        sentinel.arguments.append("--sentinel")
        watching = {"sentinel monitor": f"main {addresses[0].replace(':', ' ')} 1", "tls-replication": "yes"}
        watcher = {"user": "watcher on >watching +sentinel|get-master-addr-by-name"}
        address = secure(sentinel, authority, watching | watcher)
        with sentinel:
            yield (
                redis,
                f"rediss+sentinel://{address}/main",
                settings | {"redis_sentinel_username": "watcher", "redis_sentinel_password": "watching"},
            )


async def test_tls_with_a_user_that_cannot_configure(secured, kafka, tmp_path):
    redis, url, settings = secured
    await check(url, **settings)
    env = {ExecutorSettings.variable(name): str(value) for name, value in settings.items()}
    async with open_shop(kafka, url, tmp_path, **env) as shop:
        results = [await shop.ship("a", idempotency_key="k") for _ in range(2)]
        assert [result.value for result in results] == ["a", "a"] and shop.shipped == ["a"]
    for node in redis.nodes:
        assert "no permissions" in node.command("ACL", "DRYRUN", "toolbus", "CONFIG", "GET", "save")
        # redis-py also tries a few commands of its own on connecting, and does without them.
        assert not [denial for denial in node.command("ACL", "LOG") if "lua" in denial]

    with pytest.raises(SettingsError, match="TOOLBUS_REDIS_USERNAME and _PASSWORD") as refused:
        await check(url, **settings | {"redis_password": "mistaken"})
    assert "mistaken" not in str(refused.value)
    with pytest.raises(SettingsError, match="TOOLBUS_REDIS_CA_FILE"):
        await check(url, **settings | {"redis_ca_file": None})
    with pytest.raises(SettingsError, match="TOOLBUS_REDIS_CERT_FILE"):
        await check(url, **settings | {"redis_cert_file": tmp_path / "expired.pem"})
    with pytest.raises(SettingsError, match="the keys other:"):
        await check(url, "other", **settings)
    if "sentinel" in url:
        with pytest.raises(SettingsError, match="TOOLBUS_REDIS_SENTINEL_USERNAME and _PASSWORD"):
            await check(url, **settings | {"redis_sentinel_password": "mistaken"})
        files = {name: settings[name] for name in ("redis_ca_file", "redis_cert_file")}
        with pytest.raises(SettingsError, match=r"is a sentinel: use redis\+sentinel://"):
            await check(url.replace("+sentinel", "").removesuffix("/main"), **files)
    if "cluster" in url:
        with pytest.raises(SettingsError, match=r"is a Cluster node: use redis\+cluster://"):
            await check(url.replace("+cluster", "").split(",")[0], **settings)
    with pytest.raises(SettingsError, match="rediss:// for a TLS port"):
        await check(url.replace("rediss", "redis"))

    url += f"?ssl_ca_certs={settings['redis_ca_file']}"
    await check(url, **settings | {"redis_ca_file": None})
    with pytest.raises(SettingsError, match="drop one"):
        await check(url, **settings)


async def test_a_renewed_certificate_and_password_are_used_at_the_next_connect(
    secured, tmp_path, monkeypatch
):
    redis, url, settings = secured
    certificate, password = settings["redis_cert_file"], tmp_path / "secrets" / "redis-password"
    password.parent.mkdir()
    password.write_text(settings.pop("redis_password"))
    monkeypatch.setenv("TOOLBUS_SECRETS_DIR", str(password.parent))
    valid = certificate.read_bytes()
    certificate.write_bytes((tmp_path / "expired.pem").read_bytes())
    store = store_of(url, **settings)

    async def runs():
        try:
            return await store._send(("EVAL", "return 1", 1, "shop-1:"))
        except FAILURES:
            await store.recover()
            return False

    async def connects():
        with suppress(*FAILURES):
            return await store.infos() and await runs()

    try:
        assert not await connects()
        certificate.write_bytes(valid)
        await until(connects)

        # Connections that have been in use look at the file again too.
        certificate.write_bytes((tmp_path / "expired.pem").read_bytes())
        for node in redis.nodes:
            node.command("CLIENT", "KILL", "USER", "toolbus")
        assert not await runs() and not await runs()

        certificate.write_bytes(valid)
        password.write_text("rotated")
        for node in redis.nodes:
            node.command("ACL", "SETUSER", "toolbus", "resetpass", ">rotated")
        await until(runs)
    finally:
        await store.close()
