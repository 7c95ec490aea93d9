import time

import pytest
import redis

from tests.cli.shop import tools
from toolbus import keyfiles
from toolbus.doctor import trip
from toolbus.doctor.checks import clock_check, skew
from toolbus.doctor.kafka import topic_check
from toolbus.local.servers import Redis
from toolbus_executor.worker import Worker
from toolbus_schemas.bus.admin import TopicState


async def examine(shell, *arguments, **env):
    ran = await shell("doctor", "--json", *arguments, **env)
    assert ran.code == (0 if ran.json["ok"] else 1)
    return {check["check"]: f"{check['status']}: {check['detail']}" for check in ran.json["checks"]}


def having(status, checks):
    return {name for name, said in checks.items() if said.startswith(status)}


async def test_a_healthy_fleet_passes_every_check(shop):
    checks = await examine(shop)
    assert having("ok", checks) == set(checks) >= {"fleet key", "redis clock", "round trip", "executor clock"}
    assert "An executor answered" in (await shop("doctor")).out


async def test_an_agent_service_checks_only_what_it_can_reach(shop, fleet):
    shop.env = {name: fleet.env[name] for name in ("TOOLBUS_KAFKA", "TOOLBUS_FLEET")}
    checks = await examine(shop, "--service", "agent")
    assert having("skipped", checks) == {"keys", "redis", "round trip"}
    assert "toolbus topics apply --service agent" in checks[f"{fleet.name}.results.agent"]

    await shop("topics", "apply", "--service", "agent")
    checks = await examine(shop, TOOLBUS_SESSION=fleet.session().dumps())
    assert set(checks) - having("ok", checks) == {"keys", "redis"}


async def test_keys_that_do_not_fit_are_named_with_the_remedy(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(trip, "_SECONDS", 3)
    keyfiles.create(tmp_path / "other", "tests")
    checks = await examine(
        shop, TOOLBUS_ISSUER_KEYS="other/issuer.json", TOOLBUS_AUDITOR_KEYS="other/executor.json"
    )
    assert having("failed", checks) == {"signing key", "fleet key", "auditor keys", "round trip"}
    assert "from the same folder" in checks["signing key"]


async def test_a_fleet_without_executors_says_to_start_one(fleet, shell, monkeypatch):
    monkeypatch.setattr(trip, "_SECONDS", 0.1)
    checks = await examine(shell, **fleet.env)
    assert having("failed", checks) == {"round trip"}
    assert "toolbus run" in checks["round trip"]


async def test_an_executor_whose_clock_is_behind_fails(fleet, shell, monkeypatch):
    monkeypatch.setattr("tests.fleet.Worker", lambda *parts: Worker(*parts, clock=lambda: time.time() - 30))
    await fleet.worker(tools)
    checks = await examine(shell, **fleet.env)
    assert having("failed", checks) == {"executor clock"}
    assert "behind this machine's" in checks["executor clock"]


async def test_a_redis_that_forgets_or_forbids_scripts_fails(fleet, shell, tmp_path):
    with Redis(tmp_path / "redis") as server, redis.Redis.from_url(server.url) as admin:
        shell.env = fleet.env | {"TOOLBUS_REDIS": server.url, "TOOLBUS_ISSUER_KEYS": ""}
        admin.config_set("maxmemory-policy", "volatile-lru")
        assert "set maxmemory-policy noeviction" in (await examine(shell))["redis"]
        admin.config_set("maxmemory-policy", "noeviction", "maxmemory", 1000)
        assert having("failed", await examine(shell)) == {"redis memory"}
        admin.execute_command("ACL", "SETUSER", "default", "-@write")
        assert "@write" in (await examine(shell))["redis"]
        admin.execute_command("ACL", "SETUSER", "default", "+@write", "-@scripting")
        assert "Allow this user EVAL" in (await examine(shell))["redis"]


@pytest.mark.parametrize(
    ("state", "status", "remedy"),
    [
        ({"leaderless": 1}, "failed", "no leader"),
        ({"configs": {"cleanup.policy": "compact,delete"}}, "failed", "cleanup.policy=delete"),
        ({"configs": {"max.message.bytes": "100000"}}, "failed", "max.message.bytes"),
        ({"under_replicated": 2}, "warning", "lack a copy"),
        ({"configs": {"min.insync.replicas": "1"}}, "warning", "min.insync.replicas=2"),
        ({}, "ok", "DescribeConfigs"),
    ],
)
def test_a_topic_is_judged_by_its_state(state, status, remedy):
    check = topic_check(TopicState("t", partitions=4, replication=3, **state))
    assert (check.status, remedy in check.detail) == (status, True)


def test_a_slow_answer_is_not_taken_for_skew():
    assert [skew(theirs, 100, 110) for theirs in (97, 100, 109, 115)] == [-3, 0, 0, 5]
    assert [clock_check("c", "Its", seconds).status for seconds in (-3, 0.5, 5)] == ["failed", "ok", "failed"]
