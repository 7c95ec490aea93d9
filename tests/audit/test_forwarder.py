"""The forwarder, on real Kafka."""

import asyncio
import copy
import json
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from tests.audit.logs import Log, altered, event
from tests.audit.receivers import POISON, Bulk, Hec
from tests.fleet import until
from toolbus.local.process import Child
from toolbus_consumers import forwarder, links
from toolbus_consumers.files import verify_files
from toolbus_consumers.verifier import verify_topic
from toolbus_schemas.audit import Chain
from toolbus_schemas.settings import SettingsError


@pytest.fixture
def hec():
    with Hec() as server:
        server.settings = {"url": server.url, "token": server.token}
        yield server


def numbers(server):
    return [one["metadata"]["sequence"] for one in server.events if one["class_uid"] == 6003]


def alerts(server):
    return [
        (a["status_code"], a["unmapped"].get("first"), a["unmapped"].get("last")) for a in server.alerts()
    ]


async def test_a_sink_that_is_down_lags_and_stalls_no_other(topic, hec):
    await topic.write(topic.log.chain(4, closed=True))
    hec.down = True
    async with topic.forwarding("splunk", **hec.settings):
        await topic.forward("file", folder=topic.folder / "out")
        await until(lambda: hec.requests > 3)
        assert await topic.lag("splunk") == 5
        hec.down = False
        await topic.caught_up("splunk")
    assert sorted(numbers(hec)) == list(range(12))
    report = verify_files((topic.folder / "out").iterdir(), topic.log.keys, whole=True)
    assert report.ok and report.events == 12 and report.chains[0].closed


async def test_tampering_becomes_alerts_and_is_never_shipped_as_genuine(topic, hec):
    values, forked = topic.log.chain(5, 2), Chain(topic.log.fleet)
    other_history = topic.log.sign(copy.copy(forked), [event()])
    topic.log.sign(forked, [event()])
    forged = Log(topic.log.fleet).sign(Chain(topic.log.fleet), [event(user="mallory")])
    await topic.write([values[0], altered(values[1], 0, user="mallory"), forged, b"junk", *values[3:]])
    await topic.write([other_history, topic.log.sign(forked, [event()])], partition=1)
    await topic.write(topic.log.chain(3, 2)[1:], partition=2)
    await topic.forward("splunk", **hec.settings)
    assert sorted(alerts(hec), key=str) == [
        ("altered", 2, 2),
        ("broken_link", 1, 1),
        ("removed", 0, 1),
        ("removed", 4, 5),
        ("unknown_key", None, None),
        ("unreadable", None, None),
    ]
    assert len(numbers(hec)) == 7 + 2 + 4 and "mallory" not in json.dumps(hec.events)
    found = {finding.id for finding in (await verify_topic(topic.auditor)).findings}
    assert found == {alert["metadata"]["uid"] for alert in hec.alerts()}


async def test_a_restart_raises_no_false_alarm_and_misses_no_hole(topic, hec, monkeypatch):
    monkeypatch.setattr(links, "_WINDOWS", (-60, 0, None))  # as if the earlier batches were old
    whole, holed = topic.log.chain(6, 1), topic.log.chain(4, 1)
    await topic.write([*whole[:4], *holed[:2]])
    await topic.forward("splunk", **hec.settings)
    await topic.write([whole[1], whole[4], whole[4], holed[3], whole[0], whole[5]])
    await topic.forward("splunk", **hec.settings)
    assert alerts(hec) == [("removed", 2, 2)]
    assert len(set(hec.calls())) == 9


async def test_a_good_copy_of_a_damaged_batch_is_shipped(topic, hec):
    values = topic.log.chain(2, 2)
    await topic.write([altered(values[0], 1, user="x"), values[1], values[1], values[0]])
    await topic.forward("splunk", **hec.settings)
    assert sorted(numbers(hec)) == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_second_history_is_shipped_with_an_alert(topic, hec, restart):
    values, others = topic.log.forked([2, 1], [2])
    await topic.write([*values, values[1]])
    if restart:
        await topic.forward("splunk", **hec.settings)
    await topic.write(others)
    await topic.forward("splunk", **hec.settings)
    assert sorted(numbers(hec)) == [0, 1, 1, 2, 2, 3] and len(set(hec.calls())) == 6
    assert alerts(hec) == [("broken_link", 1, 1)]


async def test_a_parked_event_counts_as_an_alert_and_not_as_shipped(topic, hec):
    await topic.write([topic.log.sign(Chain(topic.log.fleet), [event(), event(tool=POISON), event()])])
    async with topic.forwarding("splunk", **hec.settings) as running:
        await topic.caught_up("splunk")
    assert (running.health.shipped, running.health.alerts) == (2, 1)


async def test_retention_raises_one_alert_for_a_group_with_no_position(topic, hec):
    values = topic.log.chain(6, 1)
    await topic.write([*values[:3], values[0], *values[3:]])
    async with topic.admin() as admin:
        await admin.delete_records({TopicPartition(topic.name, 0): RecordsToDelete(3)})
    await topic.forward("splunk", **hec.settings)
    await topic.forward("splunk", **hec.settings)
    assert sorted(numbers(hec)) == [0, 3, 4, 5]
    [alert] = hec.alerts()
    assert "offsets 0 to 2 left the topic and Kafka has no record" in alert["message"]
    assert (await verify_topic(topic.auditor)).ok


async def test_events_that_expire_unforwarded_raise_an_alert_that_outlasts_a_restart(topic, hec, monkeypatch):
    values = topic.log.chain(6, 1)
    await topic.write(values[:2])
    await topic.forward("splunk", **hec.settings)
    await topic.write(values[2:])
    async with topic.admin() as admin:
        await admin.delete_records({TopicPartition(topic.name, 0): RecordsToDelete(4)})
    hec.down, asked = True, hec.requests
    with monkeypatch.context() as patch:
        patch.setattr(forwarder, "DRAIN_SECONDS", 0)
        async with topic.forwarding("splunk", **hec.settings):
            await until(lambda: hec.requests > asked)
    hec.down = False
    await topic.forward("splunk", **hec.settings)
    assert sorted(numbers(hec)) == [0, 1, 4, 5]
    [alert] = hec.alerts()
    assert alert["status_code"] == "removed" and "offsets 2 to 3" in alert["message"]


async def test_rebalances_raise_no_false_alarm(topic):
    chains, out = [topic.log.chain(9) for _ in range(4)], topic.folder / "out"

    async def write(start):
        for partition, values in enumerate(chains):
            await topic.write(values[start : start + 3], partition)
        await topic.caught_up("file")

    async with topic.forwarding("file", folder=out):
        await write(0)
        async with topic.forwarding("file", folder=out):
            # The second forwarder has a file once it has been given partitions.
            while len(list(out.iterdir())) < 2:
                for partition in range(4):
                    await topic.write(topic.log.chain(1), partition)
                await asyncio.sleep(0.1)
            await write(3)
        await write(6)
    report = verify_files(out.iterdir(), topic.log.keys, whole=True)
    assert report.ok and [chain.end for chain in report.chains].count(27) == 4


async def test_events_under_a_key_that_arrives_late_are_shipped_then(topic, hec):
    chain = Chain(topic.log.fleet)
    values = [topic.log.sign(chain, [event()])]
    topic.log.rotate()
    values += [topic.log.sign(chain, [event()]) for _ in range(3)]
    await topic.write(values[:3])
    await topic.forward("splunk", **hec.settings)
    assert numbers(hec) == [0] and [kind for kind, *_ in alerts(hec)] == ["unknown_key"] * 2
    async with topic.forwarding("splunk", **hec.settings):
        topic.log.save_keys(topic.keys)
        await topic.write(values[3:])
        await topic.caught_up("splunk")
    assert sorted(numbers(hec)) == [0, 1, 2, 3] and len(alerts(hec)) == 2
    assert not list((topic.folder / "parked").iterdir())


async def test_a_kill_before_the_acknowledgment_loses_nothing(topic):
    await topic.write(topic.log.chain(30, 50))
    command = [sys.executable, "-m", "toolbus", "audit", "forward", "splunk"]
    with Hec(acks=True) as server:
        server.indexing = False
        env = topic.env | {
            "TOOLBUS_SINK_URL": server.url,
            "TOOLBUS_SINK_TOKEN": server.token,
            "TOOLBUS_KAFKA_SESSION_SECONDS": "6",
        }
        with closing(Child(command, topic.folder, env)):
            # Polled for long enough that a commit would have happened.
            await until(lambda: server.waiting and server.requests > 15)
        server.restart()
        server.indexing = True
        with closing(Child(command, topic.folder, env)) as child:
            await topic.caught_up("splunk")
            child.send(signal.SIGTERM)
            assert await asyncio.to_thread(child.wait, 60) == 0, child.output()
        assert sorted(numbers(server)) == list(range(1500)) and not alerts(server)


async def test_a_bad_key_stops_the_command_with_the_cause(topic):
    await topic.write([topic.log.sign(Chain(topic.log.fleet), [event()])])
    with Bulk() as server:
        ran = await topic.command("audit", "forward", "elasticsearch", "--url", server.url)
    assert ran.returncode == 1 and "401" in ran.stderr and "Traceback" not in ran.stderr
    assert await topic.lag("elasticsearch") == 1


async def test_standard_output_can_be_verified(topic, capfdbinary):
    await topic.write(topic.log.chain(2))
    capfdbinary.readouterr()
    await topic.forward("stdout")
    (path := topic.folder / "out.jsonl").write_bytes(capfdbinary.readouterr().out)
    report = verify_files([path], topic.log.keys)
    assert report.ok and report.events == 6


async def test_a_stalled_reader_of_standard_output_does_not_hold_up_the_exit(topic):
    await topic.write(topic.log.chain(10, 50))
    command = [sys.executable, "-m", "toolbus", "audit", "forward", "stdout"]
    with subprocess.Popen(command, cwd=topic.folder, env=topic.env, stdout=subprocess.PIPE) as process:
        await asyncio.to_thread(process.stdout.read, 1)
        process.terminate()
        assert await asyncio.to_thread(process.wait, 60) == 0
    assert await topic.lag("stdout") > 0


async def test_a_file_in_place_of_the_folder_is_refused_at_the_start(topic):
    (topic.folder / "out").touch()
    with pytest.raises(SettingsError, match="which is a file"):
        topic.forwarder("file", folder=topic.folder / "out")
