"""verify, search, tail and dead, on real Kafka."""

import asyncio
import errno
import json
import os
import sys
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tests.audit.logs import HOSTILE, altered, event
from tests.fleet import until
from toolbus.cli import audit, dead
from toolbus.local.process import Child
from toolbus_consumers.search import iso, parse_time
from toolbus_schemas import topics
from toolbus_schemas.audit import Chain
from toolbus_schemas.events import DEAD_LETTER


async def invoke(topic, app, *arguments):
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, env=topic.env, catch_exceptions=False)


async def test_verify_names_the_event_and_its_record(topic):
    values = topic.log.chain(3, closed=True)
    empty = await invoke(topic, audit.app, "verify")
    assert empty.exit_code == 2 and "nothing is proven" in empty.stderr
    await topic.write(values)
    assert (await invoke(topic, audit.app, "verify")).exit_code == 0
    await topic.write([altered(values[1], 1, user="x")])
    bad = await invoke(topic, audit.app, "verify")
    assert (
        bad.exit_code == 1 and "altered: event 4 of chain" in bad.stdout and f"{topic.name}:0:4" in bad.stdout
    )


async def test_verify_passes_over_no_file_in_silence(topic):
    await topic.write(topic.log.chain(2, closed=True))
    out, empty = topic.folder / "out", topic.folder / "empty"
    await topic.forward("file", folder=out / "day1")
    [genuine] = (out / "day1").iterdir()
    (out / "notes.txt").touch()
    empty.mkdir()

    async def verify(*paths):
        ran = await invoke(topic, audit.app, "verify", *map(str, paths))
        return ran.exit_code, ran.output

    code, said = await verify(out)
    assert code == 0 and "6 genuine" in said and "notes.txt is not a .jsonl file" in said
    assert (await verify(out, empty))[0] == 2
    (empty / "a.jsonl").touch()
    assert (await verify(empty))[0] == 2
    (out / "B.JSONL").write_text(genuine.read_text().replace("lookup_account", "other"))
    assert (await verify(out))[0] == 1
    (out / "B.JSONL").rename(empty / "b.jsonl")
    (out / "linked").symlink_to(empty)
    (out / "loop").symlink_to(out)
    assert (await verify(out))[0] == 1
    (out / "old.jsonl.gz").touch()
    assert "Unpack it" in (await verify(out))[1]


async def test_verify_refuses_a_folder_that_it_cannot_read(topic, monkeypatch):
    closed, scandir = topic.folder / "out/closed", os.scandir
    closed.mkdir(parents=True)

    def refusing(path):  # a mode would not stop root
        if path == str(closed):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    ran = await invoke(topic, audit.app, "verify", str(closed.parent))
    assert (ran.exit_code, ran.output) == (2, f"toolbus: Cannot read {closed}: Permission denied.\n")


async def test_search(topic):
    start = int(time.time() * 1000) - 60_000
    unknown = event(time=start + 1500, run="r1", step="s2", tool="refund", code="OUTCOME_UNKNOWN")
    events = [
        event(time=start, run="r1", step="s1"),
        unknown,
        event(time=start + 2000, user="op", tool="toolbus.unknown.settle", subject=unknown["call_id"]),
        event(time=start + 3000, tenant="other", tool=HOSTILE, decision="deny", code="TOOL_NOT_ALLOWED"),
    ]
    log, fleet = topic.log, topic.log.fleet
    await topic.write([log.sign(Chain(fleet), events[1:]), altered(log.chain(1, 1)[0], 0, user="op")])
    await topic.write([log.sign(Chain(fleet), [events[0], unknown])], partition=1)

    async def search(*arguments):
        ran = await invoke(topic, audit.app, "search", "--json", *arguments)
        ids = [one["call_id"] for one in events]
        return [ids.index(json.loads(line)["call_id"]) for line in ran.stdout.splitlines()]

    assert await search() == [0, 1, 2, 3]
    assert await search("--tenant", "other") == await search("--limit", "1") == [3]
    assert await search("--user", "op") == [2]
    assert await search("--code", "outcome_unknown") == await search("--run", "r1", "--tool", "refund") == [1]
    assert await search("--call", unknown["call_id"]) == [1, 2]
    assert await search("--call", f"{unknown['call_id']}.scope") == [1, 2]
    assert await search("--since", iso(start + 1000), "--until", iso(start + 2500)) == [1, 2]

    shown = await invoke(topic, audit.app, "search")
    lines = shown.stdout.splitlines()
    assert len(lines) == 5 and all(map(str.isprintable, lines)) and "altered" in shown.stderr
    assert shown.exit_code == 1
    assert lines[4].split()[5] == "TOOL_NOT_ALLOWED"

    heading, _, *steps = (await invoke(topic, audit.app, "search", "--run", "r1")).stdout.splitlines()
    assert heading.startswith("Run r1 of u1 in meridian-eu")
    assert [step.split()[:4] for step in steps] == [
        ["+0.000s", "1", "lookup_account", "OK"],
        ["+1.500s", "2", "refund", "OUTCOME_UNKNOWN"],
    ]
    for bad in (["--since", "yesterday"], ["--code", "NOPE"], ["--since", "1h", "--until", "2h"]):
        assert (await invoke(topic, audit.app, "search", *bad)).exit_code == 2


async def test_until_reads_a_day_further_and_no_more(topic):
    day_ago = int(time.time() * 1000) - 86_400_000
    late = event(time=day_ago - 1, decision="undelivered")
    await topic.write([topic.log.sign(Chain(topic.log.fleet), [late]), b"junk"])
    found = await invoke(topic, audit.app, "search", "--until", iso(day_ago))
    assert late["call_id"] in found.stdout and "unreadable" in found.stderr
    skipped = await invoke(topic, audit.app, "search", "--until", iso(day_ago - 3_600_000))
    assert (skipped.exit_code, skipped.output) == (0, "No event matches.\n")


async def test_what_the_locale_cannot_write_is_escaped(topic):
    await topic.write([topic.log.sign(Chain(topic.log.fleet), [event(user="名")])])
    letter = {"time": 5, "topic": "t", "partition": 2, "offset": 7, "size": 1, "excerpt": b"", "reason": "名"}
    await topic.write([DEAD_LETTER.encode(letter)], topic=topics.dead(topic.log.fleet))
    invoked = CliRunner(charset="latin-1").invoke
    for app, *arguments in ((audit.app, "search"), (dead.app, "list"), (dead.app, "show", "t:2:7")):
        assert "\\u540d" in (await asyncio.to_thread(invoked, app, arguments, env=topic.env)).stdout


def test_times():
    assert parse_time("15M", 1000) == 100
    assert parse_time("1970-01-02", 0) == parse_time("1970-01-02T01:00+01:00", 0) == 86400
    with pytest.raises(ValueError, match="15m"):
        parse_time("soon", 0)


async def test_tail_follows(topic):
    command = [sys.executable, "-m", "toolbus", "audit", "tail", "--user", "ann"]
    chain = Chain(topic.log.fleet)
    with closing(Child(command, topic.folder, topic.env | {"PYTHONIOENCODING": "latin-1"})) as child:
        for tool in ("first_tool", "second_tool"):
            await topic.write(
                [topic.log.sign(chain, [event(user="bob"), event(user="ann", run="名", tool=tool)])]
            )
            await until(lambda tool=tool: tool in child.output())
        assert "bob" not in child.output()


async def test_dead_letters(topic):
    calls = topics.calls(topic.log.fleet)
    letter = {"time": 5, "topic": calls, "partition": 2, "size": 900, "excerpt": HOSTILE.encode()}
    first = DEAD_LETTER.encode(letter | {"offset": 7, "reason": "bad_seal"})
    second = DEAD_LETTER.encode(letter | {"offset": 8, "reason": HOSTILE, "time": 2**62})
    await topic.write([first, first, second, b"junk"], topic=topics.dead(topic.log.fleet))

    lines = (await invoke(topic, dead.app, "list")).stdout.splitlines()
    assert len(lines) == 4 and all(map(str.isprintable, lines)) and "unreadable_letter" in lines[3]
    cut = await invoke(topic, dead.app, "list", "--limit", "1")
    assert "unreadable_letter" in cut.stdout and "the latest 1 of 3" in cut.stderr
    listed = json.loads((await invoke(topic, dead.app, "list", "--json", "--reason", "bad_seal")).stdout)
    assert (listed["record"], bytes.fromhex(listed["excerpt"])) == (f"{calls}:2:7", HOSTILE.encode())

    shown = (await invoke(topic, dead.app, "show", "2:7")).stdout
    assert "not sealed with this session's key" in shown and shown.replace("\n", "").isprintable()
    assert (await invoke(topic, dead.app, "show", "2:9")).exit_code == 1
    assert (await invoke(topic, dead.app, "show", "garbage")).exit_code == 2
    assert (await invoke(topic, dead.app, "list", "--reason", "bad_sig")).exit_code == 2
