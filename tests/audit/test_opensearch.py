"""The bulk sink against a real OpenSearch, which Maven fetches. Set TEST_OPENSEARCH=1 to run it."""

import os
import shutil
import subprocess
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests.audit.logs import HOSTILE, event
from tests.audit.receivers import await_port, free_port
from tests.audit.sending import send, sink_of
from toolbus.local.process import Child
from toolbus_consumers.sinks import SinkError

VERSION = "2.19.1"
NOBODY = 65534

pytestmark = pytest.mark.skipif(
    not os.environ.get("TEST_OPENSEARCH"), reason="set TEST_OPENSEARCH=1 to fetch and start OpenSearch"
)


@pytest.fixture(scope="module")
def server():
    # Not under pytest's folder, which only its owner may enter: OpenSearch refuses to run as root.
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        artifact = f"org.opensearch.distribution.integ-test-zip:opensearch:{VERSION}:zip"
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"
        fetch = ["mvn", "-B", "-q", goal, f"-Dartifact={artifact}", "-DoutputDirectory=."]
        subprocess.run(fetch, cwd=folder, check=True)
        with zipfile.ZipFile(folder / f"opensearch-{VERSION}.zip") as archive:
            archive.extractall(folder)
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": port,
            "transport.port": free_port(),
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        command = [
            "bash",
            f"opensearch-{VERSION}/bin/opensearch",
            *(f"-E{k}={v}" for k, v in settings.items()),
        ]
        if os.geteuid() == 0:
            for path in (folder, *folder.rglob("*")):
                os.chown(path, NOBODY, NOBODY)
            command = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *command]
        env = {
            "PATH": os.environ["PATH"],
            "OPENSEARCH_JAVA_HOME": str(Path(shutil.which("java")).resolve().parents[1]),
            "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1",
        }
        with closing(Child(command, folder, env)) as child:
            await_port(port, child)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
                client.get("/_cluster/health?wait_for_status=yellow").raise_for_status()
                yield client


def to(server, index):
    return sink_of("opensearch", url=str(server.base_url), index=index)


def stored(server, index, query=None):
    server.post("/_refresh")
    answer = server.post(f"/{index}-*/_search", json={"query": query or {"match_all": {}}}).json()
    return [hit["_source"] for hit in answer["hits"]["hits"]]


async def test_a_redelivered_call_is_stored_once_and_no_text_upsets_the_mapping(server, tmp_path):
    events = [event(run="2030-01-01"), event(tool=HOSTILE, args="\U0001f600" * 9000), event(resources=["a"])]
    await send(to(server, "once"), events, tmp_path)
    next_day = events[0] | {"time": events[0]["time"] + 86_400_000}
    await send(to(server, "once"), [next_day, *events], tmp_path)
    assert len(stored(server, "once")) == 3 and not list(tmp_path.iterdir())
    assert len(stored(server, "once", {"term": {"api.operation": HOSTILE}})) == 1
    assert len(stored(server, "once", {"range": {"@timestamp": {"gte": "now-1h", "lte": "now+1h"}}})) == 3


async def test_an_event_against_the_mapping_is_parked(server, tmp_path):
    mappings = {"properties": {"unmapped": {"properties": {"run": {"type": "long"}}}}}
    template = {"index_patterns": ["strict-*"], "template": {"mappings": mappings}}
    server.put("/_index_template/strict", json=template).raise_for_status()
    await send(to(server, "strict"), [event(run="1"), event(run="one"), event(run="2")], tmp_path)
    assert sorted(one["class_uid"] for one in stored(server, "strict")) == [2004, 6003, 6003]
    assert "mapper_parsing_exception" in next(tmp_path.iterdir()).read_text()


async def test_an_event_for_an_old_index_that_is_blocked_goes_to_todays(server, tmp_path):
    old = event(sent_at=event()["time"] - 7 * 86_400_000)
    await send(to(server, "aged"), [old], tmp_path)
    server.put("/aged-*/_block/write").raise_for_status()
    await send(to(server, "aged"), [old | {"call_id": "other"}], tmp_path)
    assert len(stored(server, "aged")) == 2


async def test_a_closed_index_stops_it(server, tmp_path):
    first = event()
    await send(to(server, "closed"), [first], tmp_path)
    server.post("/closed-*/_close").raise_for_status()
    with pytest.raises(SinkError, match="index_closed_exception"):
        await send(to(server, "closed"), [first | {"call_id": "other"}], tmp_path)
