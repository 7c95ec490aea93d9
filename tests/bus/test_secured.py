import asyncio
import base64
import json
import logging
import time
from contextlib import AsyncExitStack

import pytest
from typer.testing import CliRunner

from tests.bus.helpers import Fleet, deliver, read, read_until, values
from tests.bus.secured import KEY_PASSWORD, Authority, password, secured, token  # noqa: F401
from tests.cli.shell import shell  # noqa: F401
from tests.fleet import Fleet as WholeFleet
from tests.fleet import until
from tests.ledger.shop import Shop
from toolbus import Client
from toolbus.cli.topics import app
from toolbus.serving.board import Board, Report
from toolbus_schemas import topics
from toolbus_schemas.bus import BusError
from toolbus_schemas.bus.admin import describe_topics
from toolbus_schemas.bus.cluster import Health, Unreachable


@pytest.fixture
async def broker(secured, fleet_name):  # noqa: F811
    await Fleet(fleet_name, kafka=secured.bootstrap).apply(1, ["research", "billing"])
    return secured


async def round_trip(fleet_name, settings):
    async with Fleet(fleet_name, **settings) as fleet:
        tail = await fleet.tail(fleet.calls)
        await deliver(await fleet.publisher(), fleet.calls, tail.partition, [b"hello"])
        return await read_until(tail, b"hello")


def oauth(broker, **settings):
    return broker.tls("SASL_SSL") | {"kafka_sasl": "OAUTHBEARER"} | settings


async def test_tls(broker, fleet_name):
    assert await round_trip(fleet_name, broker.tls()) == [b"hello"]


async def test_mutual_tls_connects_as_the_certificates_subject(broker, fleet_name):
    certificate, key = broker.authority.issue("agent", KEY_PASSWORD)
    settings = broker.tls() | {"kafka_cert_file": certificate, "kafka_key_file": key}
    with pytest.raises(BusError, match="TOOLBUS_KAFKA_KEY_PASSWORD"):
        await round_trip(fleet_name, settings)
    settings["kafka_key_password"] = KEY_PASSWORD
    with pytest.raises(BusError, match="denies this access"):
        await round_trip(fleet_name, settings)

    calls = {"resource": "topic", "name": topics.calls(fleet_name), "pattern": "literal"}
    await broker.grant("CN=agent", [calls | {"operation": "Read"}, calls | {"operation": "Write"}])
    await acls_are_in_force(broker, fleet_name)
    assert await round_trip(fleet_name, settings) == [b"hello"]


async def acls_are_in_force(broker, fleet_name):
    """A broker learns of changes in order, so once it knows a newer topic it knows the ACLs."""
    await Fleet(fleet_name, kafka=broker.bootstrap).apply(2)


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"])
async def test_passwords(broker, fleet_name, mechanism, caplog):
    with caplog.at_level(logging.DEBUG):
        assert await round_trip(fleet_name, broker.login("admin", mechanism)) == [b"hello"]
        with pytest.raises(BusError, match="refused the credentials") as refusal:
            await round_trip(
                fleet_name, broker.login("admin", mechanism) | {"kafka_password": "bad-password"}
            )
    assert "-password" not in caplog.text + str(refusal.value)


async def test_sasl_goes_without_tls_only_when_told_to(broker, fleet_name):
    settings = broker.login("admin") | {
        "kafka": broker.bootstrap_for("SASL_PLAINTEXT"),
        "kafka_ca_file": None,
    }
    with pytest.raises(BusError, match="TOOLBUS_KAFKA_TLS"):
        await round_trip(fleet_name, settings)
    assert await round_trip(fleet_name, settings | {"kafka_tls": False}) == [b"hello"]


async def test_a_token_file_is_read_again_when_the_broker_ends_the_session(broker, fleet_name, tmp_path):
    file = tmp_path / "token"
    file.write_text(token("admin", seconds=-60))
    with pytest.raises(BusError, match=r"refused the credentials\. Check the token"):
        await round_trip(fleet_name, oauth(broker, kafka_token_file=file))

    file.write_bytes(f"\ufeff{token('admin')}\r\n".encode())
    async with Fleet(fleet_name, **oauth(broker, kafka_token_file=file)) as fleet:
        publisher = await fleet.publisher()
        assert await publisher.send(fleet.calls, 0, None, b"as admin")
        file.write_text(token("nobody"))

        async def refused():
            return not await publisher.send(fleet.calls, 0, None, b"as nobody")

        await until(refused)
        file.write_text(token("admin"))
        await until(lambda: publisher.send(fleet.calls, 0, None, b"as admin again"))


async def test_a_token_endpoint_is_asked_once_with_the_clients_credentials(broker, fleet_name):
    forms = []

    async def endpoint(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        forms.append(await reader.readexactly(int(head.split("Content-Length: ")[1].split()[0])))
        status = "200 OK" if base64.b64encode(b"toolbus:s3cret").decode() in head else "401 Unauthorized"
        grant = json.dumps({"access_token": token("admin"), "expires_in": 600})
        writer.write(f"HTTP/1.0 {status}\r\n\r\n{grant}".encode())
        writer.close()

    async with await asyncio.start_server(endpoint, "127.0.0.1", 0) as server:
        settings = oauth(
            broker,
            kafka_oauth_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/token",
            kafka_oauth_client_id="toolbus",
            kafka_oauth_client_secret="s3cret",
            kafka_oauth_scope="kafka",
        )
        assert await round_trip(fleet_name, settings) == [b"hello"]
        assert forms == [b"grant_type=client_credentials&scope=kafka"]
        with pytest.raises(BusError, match=r"TOOLBUS_KAFKA_OAUTH_URL gave no token \(HTTP 401\)"):
            await round_trip(fleet_name, settings | {"kafka_oauth_client_secret": "wrong"})


async def test_each_mismatch_with_the_listener_names_its_setting(broker, fleet_name, tmp_path):
    plaintext = {"kafka": broker.bootstrap_for("SASL_PLAINTEXT"), "kafka_ca_file": None, "kafka_tls": False}
    certificate, key = Authority(tmp_path, "foreign").issue("agent")
    for settings, remedy in [
        (broker.tls() | {"kafka_cert_file": certificate, "kafka_key_file": key}, "TOOLBUS_KAFKA_CERT_FILE"),
        (broker.tls() | {"kafka_ca_file": Authority(tmp_path, "other").file}, "not trusted.*KAFKA_CA_FILE"),
        (broker.tls() | {"kafka": broker.bootstrap_for("SSL").replace("127.0.0.1", "localhost")}, "mismatch"),
        ({"kafka": broker.bootstrap_for("SSL")}, "TOOLBUS_KAFKA_TLS"),
        (broker.tls("SASL_SSL"), "TOOLBUS_KAFKA_SASL"),
        (broker.login("admin", "PLAIN") | plaintext, "does not offer PLAIN"),
    ]:
        with pytest.raises(BusError, match=remedy):
            await round_trip(fleet_name, settings)


@pytest.fixture
async def principals(broker, fleet_name):
    """Each user, with exactly the ACLs that `toolbus topics print` lists for its role."""
    arguments = ["print", "--json", "--fleet", fleet_name, "--service", "research", "--service", "billing"]
    acls = json.loads(CliRunner().invoke(app, arguments).stdout)["acls"]
    async with AsyncExitStack() as stack:
        fleets = {}
        for user in ("executor", "auditor", "research", "billing"):
            await broker.grant(user, [acl for acl in acls if acl["principal"].endswith(f"-{user}")])
            fleets[user] = await stack.enter_async_context(Fleet(fleet_name, **broker.login(user)))
        await acls_are_in_force(broker, fleet_name)
        yield fleets


async def test_the_printed_acls_are_enough(principals, fleet_name):
    executor, auditor, agent = principals["executor"], principals["auditor"], principals["research"]
    audit, dead = topics.audit(fleet_name), topics.dead(fleet_name)
    tail, caller = await agent.tail(agent.results), await agent.publisher()
    assert await caller.partitions(agent.calls) == 2
    await deliver(caller, agent.calls, 0, [b"call"])

    group, publisher = await executor.group(), await executor.publisher()
    [call] = await read(group, 1)
    for topic, partition in [(agent.results, tail.partition), (audit, 0), (dead, 0)]:
        await deliver(publisher, topic, partition, [b"answer"])
    group.finish(call)
    await group.close()
    assert (await executor.state()).lag == 0
    assert values(await read(tail, 1)) == [b"answer"]
    assert [state.problem for state in await describe_topics(executor.settings, [audit, dead])] == [
        None,
        None,
    ]

    forwarder = await auditor.bus.group(audit, topics.audit_group(fleet_name, "splunk"))
    try:
        assert values(await read(forwarder, 1)) == [b"answer"]
    finally:
        await forwarder.close()
    assert values(await auditor.scan(audit)) == values(await auditor.scan(dead)) == [b"answer"]


async def test_a_service_is_kept_to_its_own_topics(principals, fleet_name):
    billing = principals["billing"]
    research_results, audit = topics.results(fleet_name, "research"), topics.audit(fleet_name)
    for topic in (research_results, billing.calls, audit):
        with pytest.raises(BusError, match="denies this access"):
            await billing.tail(topic)
    with pytest.raises(BusError, match="denies"):
        await billing.bus.group(topics.results(fleet_name, "billing"), billing.group_name)
    with pytest.raises(BusError, match="administrator"):
        await billing.apply(services=["mine"])

    publisher = await billing.publisher()
    targets = [audit, research_results, topics.results(fleet_name, "billing"), billing.calls]
    sent = [publisher.send(topic, 0, None, b"event") for topic in targets]
    assert await asyncio.gather(*sent) == [False, False, False, True]
    assert await principals["auditor"].scan(audit) == []


async def allow(broker, fleet_name, user, **operations):
    """Grant, on the topics whose names go on with each key, that operation."""
    acl = {"resource": "topic", "pattern": "prefixed"}
    for name, operation in operations.items():
        await broker.grant(user, [acl | {"name": f"{fleet_name}.{name}", "operation": operation}])
    await acls_are_in_force(broker, fleet_name)


@pytest.fixture
async def whole(broker, fleet_name, redis_server, tmp_path):
    async with WholeFleet(fleet_name, broker.bootstrap, redis_server.url, tmp_path) as fleet:
        yield fleet


async def test_an_executor_is_unready_until_its_password_file_is_right(
    broker, whole, tmp_path, monkeypatch, caplog
):
    file, shop, board = tmp_path / "secrets" / "kafka-password", Shop(), Board(1, 30)
    file.parent.mkdir()
    file.write_text(password("admin"))
    login = {"kafka_sasl": "SCRAM-SHA-512", "kafka_username": "admin", "kafka_tls": False}
    with monkeypatch.context() as patch:
        patch.setenv("TOOLBUS_SECRETS_DIR", str(file.parent))
        worker = await whole.worker(shop.tools, kafka=broker.bootstrap_for("SASL_PLAINTEXT"), **login)

    def unready():
        board.post(0, Report("serving", worker.status()))
        return board.not_ready()

    file.write_text("stale")
    assert await until(unready) == ["process 1: Kafka refuses the credentials"]
    assert "refused the credentials" in caplog.text and not board.not_live()
    file.write_text(password("admin"))
    await until(lambda: not unready())
    assert (await (await whole.client()).run(whole.session()).call("ship", {"name": "a"})).ok


def test_each_cause_of_an_outage_is_logged_once_whichever_broker_gives_it(caplog):
    health = Health()
    for _ in range(2):
        health.answered()
        for port, cause in enumerate(["down", "down", "refusing", "down", "refusing"]):
            health.failed(time.monotonic() + 1, [Unreachable(("broker", port), cause)])
    assert [line.split()[-1] for line in caplog.messages] == ["down", "refusing"] * 2


async def test_the_end_of_a_session_is_no_outage(broker, fleet_name, tmp_path, caplog):
    (tmp_path / "token").write_text(token("admin"))
    async with Fleet(fleet_name, **oauth(broker, kafka_token_file=tmp_path / "token")) as fleet:
        publisher = await fleet.publisher()
        assert await publisher.send(fleet.calls, 0, None, b"first")
        await asyncio.sleep(1.1)  # both its sessions are over by then
        assert await publisher.reachable()
        assert await publisher.send(fleet.calls, 0, None, b"second")
    assert not caplog.records


async def test_a_refused_call_ends_at_once_and_may_repeat_a_write(broker, whole):
    await allow(broker, whole.name, "research", calls="Read", results="Read")
    async with (
        Client("research", fleet=whole.name, **broker.login("research")) as client,
        asyncio.timeout(60),
    ):
        run = client.run(whole.session(service="research"))
        alone = await run.call("ship", timeout=600)
        repeats = await asyncio.gather(
            run.call("ship", timeout=600, step="1"),
            run.call("ship", timeout=600, idempotency_key="k"),
            run.resume(alone.call_id, timeout=600),
        )
    assert {(result.code, result.effect) for result in (alone, *repeats)} == {("OUTCOME_UNKNOWN", "unknown")}
    assert all("Kafka denies this access" in result.message for result in (alone, *repeats))


async def test_quotas_are_waited_out_and_named_once(broker, fleet_name, caplog):
    await broker.limit("greedy", "producer_byte_rate", 50_000)
    await broker.limit("greedy", "consumer_byte_rate", 1000)
    await allow(broker, fleet_name, "greedy", calls="Write", call="Read")
    async with Fleet(fleet_name, **broker.login("greedy")) as fleet:
        publisher, tail = await fleet.publisher(), await fleet.tail(fleet.calls)
        assert await publisher.send(fleet.calls, tail.partition, None, bytes(600_000))
        # Its time is up before the 2 s that the broker asks for, so it never leaves.
        assert not await publisher.send(fleet.calls, tail.partition, None, b"held", expires=time.time() + 0.1)
        assert await publisher.send(fleet.calls, tail.partition, None, b"after")
        await until(lambda: "fetch" in caplog.text)
        # Minutes of asked-for silence must not look like a stuck consumer.
        assert tail._reader.cursors[tail.partition].heard_at > time.monotonic()
    assert sorted(line.split()[-4] for line in caplog.messages) == ["fetch", "produce"]


async def test_doctor_names_each_missing_acl(broker, whole, shell):  # noqa: F811
    async def said(*arguments, **env):
        login = {f"TOOLBUS_{name.upper()}": str(value) for name, value in broker.login("billing").items()}
        ran = await shell("doctor", "--json", *arguments, TOOLBUS_FLEET=whole.name, **login, **env)
        return next(f"{c['status']}: {c['detail']}" for c in ran.json["checks"] if c["check"] == "kafka ACLs")

    name, executing = whole.name, {key: whole.env[key] for key in ("TOOLBUS_EXECUTOR_KEYS", "TOOLBUS_REDIS")}
    await allow(broker, name, "billing", calls="Read", audit="Read", dead="Write")
    lacks = await said("--service", "billing")
    assert lacks.startswith(f"failed: This user lacks Read on {name}.results.billing, Write on {name}.calls.")
    lacks = await said(**executing)
    assert lacks.startswith(f"failed: This user lacks Write on {name}.audit, Write on {name}.results.*.")
