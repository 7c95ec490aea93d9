import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from toolbus.local.ports import free_port
from toolbus_schemas import topics
from toolbus_schemas.bus import BusError, codes
from toolbus_schemas.bus.admin import apply_topics, describe_topics
from toolbus_schemas.bus.cluster import Cluster


@pytest.fixture
def toolbus_topics(tmp_path, fleet_name):
    def run(*arguments, **variables):
        command = [sys.executable, "-c", "from toolbus.cli import main; main()", "topics", *arguments]
        environment = os.environ | {"TOOLBUS_FLEET": fleet_name} | variables
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("name", ["", "a.b", "a b", "-a", "a\n", "é", "a" * 64])
def test_a_name_that_could_reach_other_topics_is_refused(name):
    with pytest.raises(ValueError, match="cannot name a service"):
        topics.plan("fleet", [name])


async def test_apply_makes_what_print_lists(fleet, toolbus_topics):
    options = [
        "--json",
        "--fleet",
        f"{fleet.settings.fleet}-b",
        "--service",
        "research",
        "--replication",
        "1",
    ]
    printed = json.loads(toolbus_topics("print", *options).stdout)["topics"]
    applied = json.loads(toolbus_topics("apply", *options, TOOLBUS_KAFKA=fleet.settings.kafka).stdout)
    assert applied == [
        {"name": t["name"], "partitions": t["partitions"], "change": "created"} for t in printed
    ]

    *states, absent = await describe_topics(fleet.settings, [*(t["name"] for t in printed), fleet.results])
    for state, topic in zip(states, printed, strict=True):
        assert (state.problem, state.leaderless, state.under_replicated) == (None, 0, 0)
        assert (state.partitions, state.replication) == (topic["partitions"], 1)
        assert state.configs.items() >= topic["configs"].items()
    assert "toolbus topics apply" in absent.problem


async def test_applying_again_changes_only_what_is_asked_for(fleet):
    for partitions, calls in [(None, (2, "unchanged")), (1, (2, "unchanged")), (3, (3, "grown"))]:
        first, *others = await fleet.apply(partitions)
        assert (first.partitions, first.change) == calls
        assert {topic.change for topic in others} == {"unchanged"}
    with pytest.raises(BusError, match="replication factor"):
        await apply_topics(fleet.settings, ["research"], replication=3)


async def test_apply_waits_for_a_broker_that_is_fenced_for_a_moment(fleet, monkeypatch):
    send = Cluster.send
    refused = [(fleet.results, codes.INVALID_REPLICATION, "All brokers are currently fenced.")]
    fenced = {
        "MetadataRequest": SimpleNamespace(brokers=[]),
        "CreateTopicsRequest": SimpleNamespace(topic_errors=refused),
    }

    async def fenced_at_first(cluster, address, request, *lane):
        return fenced.pop(type(request).__name__, None) or await send(cluster, address, request, *lane)

    monkeypatch.setattr(Cluster, "send", fenced_at_first)
    applied = await fleet.apply(None, ["research"])
    assert [topic.name for topic in applied if topic.change == "created"] == [fleet.results]
    assert not fenced


def test_print_needs_no_kafka(toolbus_topics, fleet_name):
    rows = [line.split() for line in toolbus_topics("print", "--service", "research").stdout.splitlines()]
    assert [f"{fleet_name}.audit", "4", "3", "2", "30", "d"] in rows
    assert [f"{fleet_name}.executors", f"{fleet_name}.calls"] in rows
    assert [
        f"{fleet_name}-agent-research",
        "Read",
        "topic",
        f"{fleet_name}.results.research",
        "literal",
    ] in rows


def test_exit_codes(toolbus_topics):
    for result, code, cause in [
        (toolbus_topics("print", "--service", "a.b"), 2, "cannot name a service"),
        (toolbus_topics("apply"), 2, "TOOLBUS_KAFKA is not set"),
        (toolbus_topics("apply", TOOLBUS_KAFKA=f"127.0.0.1:{free_port()}"), 1, "connection refused"),
    ]:
        assert (result.returncode, result.stdout) == (code, "")
        assert cause in result.stderr
        assert "Traceback" not in result.stderr
