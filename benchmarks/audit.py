"""How fast each audit sink and `toolbus audit verify` get through a backlog, and in how much memory.

    python -m benchmarks.audit [--quick] [--executor-rate EVENTS_PER_SECOND]

It starts Kafka on loopback, signs a backlog, and runs the real commands on it, one at a time. Syslog goes
to a real rsyslog. Splunk and Elasticsearch are local servers that keep their contracts and parse every
event, in this process. Last, a forwarder is killed three times in mid-flight, and its files are verified.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.audit.logs import event
from tests.audit.receivers import RSYSLOGD, Bulk, Hec, free_port, rsyslog
from tests.audit.topic import Topic
from toolbus.local.process import Child, failure
from toolbus.local.servers import Kafka
from toolbus_schemas.audit import Chain
from toolbus_schemas.topics import AUDIT_PARTITIONS

TOOLBUS = [sys.executable, "-m", "toolbus", "audit"]
PATIENCE_SECONDS = 900
KILLS = 3
STALL_SECONDS = 10


@dataclass
class Measure:
    name: str
    per_second: int  # by the clock, from the process's start
    per_cpu_second: int  # of that process alone
    early_mb: int  # the peak in the first third of the run
    peak_mb: int


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self, _):
        self.count += 1


async def fill(topic, events, batch):
    """One chain on each partition, as from that many executors."""
    chains = [Chain(topic.log.fleet) for _ in range(AUDIT_PARTITIONS)]
    sizes = [min(batch, events - start) for start in range(0, events, batch)]
    for turn, start in enumerate(range(0, len(sizes), 20)):
        partition = turn % AUDIT_PARTITIONS
        batches = [[event() for _ in range(size)] for size in sizes[start : start + 20]]
        await topic.write([topic.log.sign(chains[partition], one) for one in batches], partition)


def start(topic, *arguments, **settings):
    env = topic.env | {f"TOOLBUS_SINK_{name.upper()}": str(value) for name, value in settings.items()}
    return closing(Child([*TOOLBUS, *map(str, arguments)], topic.folder, env))


async def watch(name, events, child, done):
    began, process, memory = time.monotonic(), psutil.Process(child.pid), []
    while True:
        if process.status() != psutil.STATUS_ZOMBIE:
            memory.append(process.memory_info().rss // 10**6)
        cpu = sum(process.cpu_times()[:2])
        if await done():
            break
        if child.wait(0) not in (None, 0) or time.monotonic() > began + PATIENCE_SECONDS:
            raise failure(f"{name} did not finish", child)
        await asyncio.sleep(0.2)
    rates = (round(events / seconds) for seconds in (time.monotonic() - began, cpu))
    return Measure(name, *rates, max(memory[: len(memory) // 3 + 1]), max(memory))


async def forward(topic, events, name, sink, **settings):
    group = name.replace(" ", "-")

    async def committed():
        return await topic.lag(group) == 0

    with start(topic, "forward", sink, "--name", group, **settings) as child:
        return await watch(name, events, child, committed)


async def verify(topic, events, name, *paths):
    async def ended():
        return f"OK: {events} genuine" in child.output()

    with start(topic, "verify", *paths) as child:
        return await watch(name, events, child, ended)


async def measure(topic, events):
    folder = topic.folder / "files"
    yield await verify(topic, events, "verify topic")
    yield await forward(topic, events, "file", "file", folder=folder)
    yield await verify(topic, events, "verify files", folder)
    shutil.rmtree(folder)
    for name, sink, server, token in (
        ("splunk", "splunk", Hec(keep=Counter()), Hec.token),
        ("splunk with acks", "splunk", Hec(acks=True, keep=Counter()), Hec.token),
        ("elasticsearch", "elasticsearch", Bulk(keep=Counter()), Bulk.key),
    ):
        with server:
            yield await forward(topic, events, name, sink, url=server.url, token=token)
        expect(name, server.keep.count, events)
    if not RSYSLOGD:
        print("syslog is left out: rsyslogd is not installed.", file=sys.stderr)
        return
    with rsyslog(topic.folder, port := free_port()) as output:
        yield await forward(topic, events, "syslog", "syslog", url=f"tcp://127.0.0.1:{port}")
        await asyncio.sleep(2)  # for rsyslog's own queue
        with output.open("rb") as lines:
            expect("syslog", sum(1 for _ in lines), events)


async def stalled(topic):
    """The peak megabytes of the forwarder that holds most: one whose Splunk acknowledges nothing."""
    with Hec(acks=True) as server:
        server.indexing = False
        with start(topic, "forward", "splunk", "--name", "stalled", url=server.url, token=Hec.token) as child:
            until = time.monotonic() + STALL_SECONDS

            async def waited():
                return time.monotonic() > until

            return (await watch("stalled", 0, child, waited)).peak_mb


async def kill_in_flight(topic, events):
    """The verifier's report on the files of a forwarder that was killed while it wrote."""
    folder, records = topic.folder / "killed", await topic.lag("killed")
    for kill in range(KILLS + 1):
        with start(topic, "forward", "file", "--name", "killed", folder=folder) as child:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while await topic.lag("killed") > records * (KILLS - kill) / (KILLS + 1):
                    if child.wait(0) is not None:
                        raise failure("The forwarder ended", child)
                    await asyncio.sleep(0.05)
                await asyncio.sleep(0.15)  # to land between two commits
    ran = subprocess.run(
        [*TOOLBUS, "verify", folder, "--whole", "--json"], env=topic.env, capture_output=True
    )
    report = json.loads(ran.stdout)
    proven = sum(chain["end"] for chain in report["chains"])
    return {
        "kills": KILLS,
        "lost": events - proven,
        "written_twice": report["events"] - proven,
        "findings": report["finding_count"],
    }


def expect(name, arrived, events):
    if arrived != events:
        sys.exit(f"{name} received {arrived} events of {events}.")


async def run(bootstrap, folder, options):
    events = 150_000 if options.quick else 1_000_000
    results = []
    async with Topic(bootstrap, "bench", folder) as topic:
        await fill(topic, events, options.batch)
        print(f"{events:,} events, in batches of {options.batch}")
        print(f"{'':18}{'events/s':>10}{'per CPU s':>11}{'early MB':>10}{'peak MB':>9}")
        async for one in measure(topic, events):
            results.append(asdict(one))
            ratio = f"  {one.per_second / rate:.1f}x an executor" if (rate := options.executor_rate) else ""
            figures = f"{one.per_second:>10,}{one.per_cpu_second:>11,}{one.early_mb:>10}{one.peak_mb:>9}"
            print(f"{one.name:18}{figures}{ratio}", flush=True)
        stalled_mb = await stalled(topic)
        print(f"Behind a sink that acknowledges nothing: {stalled_mb} MB")
        killed = await kill_in_flight(topic, events)
    print(
        "Killed {kills} times: {lost} lost, {written_twice} written twice, {findings} findings".format(
            **killed
        )
    )
    if options.json:
        document = {
            "events": events,
            "batch": options.batch,
            "results": results,
            "stalled_mb": stalled_mb,
            "killed": killed,
        }
        options.json.write_text(json.dumps(document, indent=2))
    return 1 if killed["lost"] or killed["findings"] else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="150,000 events, not a million")
    parser.add_argument("--executor-rate", type=float, help="one executor's events a second, for ratios")
    parser.add_argument("--batch", type=int, default=32, help="events under one signature (default 32)")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Kafka(Path(name) / "kafka") as kafka:
        return asyncio.run(run(kafka.bootstrap, Path(name), options))


if __name__ == "__main__":
    sys.exit(main())
