"""One real Kafka and one real Redis for the whole suite, each started when a test first asks for it."""

import uuid

import pytest

from toolbus.local.servers import Kafka, Redis

pytest_plugins = ["tests.fleet"]


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka"), progress=print) as server:
        yield server
        server.kill()  # Its data is thrown away, so a clean stop would only cost time.


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis"), progress=print) as server:
        yield server


@pytest.fixture
def fleet_name():
    """A name of its own keeps a test's topics and keys apart from the others' on the shared servers."""
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(autouse=True)
def script_never_fails(caplog):
    """An error in the ledger's script passes for an outage, whose answer a test may well expect."""
    yield
    assert not [line for line in caplog.get_records("call") if line.msg == "The ledger failed to %s: %s"]
