"""Finding programs, and filling the cache."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from certifi import where
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

from toolbus.local import programs
from toolbus.local.process import LocalError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/toolbus"


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Empty PATH, and return a way to put a script there."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def put(name, script):
        program = tmp_path / name
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program

    return put


@pytest.mark.parametrize(
    ("name", "says", "usable"),
    [
        ("java", 'openjdk version "17.0.15" 2025-04-15', True),
        ("java", 'Picked up JAVA_TOOL_OPTIONS: -Xmx1g\nopenjdk version "21" 2023-09-19', True),
        ("java", 'java version "1.8.0_402"', False),
        ("java", "Unable to locate a Java Runtime.", False),
        ("redis-server", "Redis server v=7.0.15 sha=00000000:0", True),
        ("redis-server", "Redis server v=6.2.14 sha=00000000:0", False),
    ],
)
def test_a_program_on_path_is_used_only_if_new_enough(on_path, cache, name, says, usable):
    for prefix in ("java-25", "redis"):
        programs.cached(prefix, lambda directory: None)
    program = on_path(name, f"echo '{says}' >&2")
    found = programs.java() if name == "java" else programs.redis_server()
    assert found == program if usable else found.is_relative_to(cache)


def test_a_failed_fetch_shows_why_and_leaves_nothing_for_the_next(on_path):
    on_path("java", "echo 'openjdk version \"21\"'")
    on_path("mvn", ": > half.jar; echo 'Connection reset'; exit 1")
    with pytest.raises(LocalError, match=r"(?s)Fetching Kafka with Maven failed.*Connection reset"):
        programs.kafka_jars()

    on_path("mvn", ": > whole.jar")
    messages = []
    directory = programs.kafka_jars(messages.append).parent
    assert [jar.name for jar in directory.glob("*.jar")] == ["whole.jar"]
    assert "kafka-tools" not in (directory / "pom.xml").read_text()
    programs.kafka_jars(messages.append)
    assert [message.split(" with ")[0] for message in messages] == ["Fetching Kafka 4.4.0"]


def test_a_second_fetcher_waits_for_the_first_and_uses_its_work():
    fetching, waiting = threading.Event(), threading.Event()

    def fetch(directory):
        fetching.set()
        assert waiting.wait(60)
        (directory / "program").touch()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(programs.cached, "thing", fetch)
        assert fetching.wait(60)
        second = programs.cached("thing", lambda _: pytest.fail("fetched twice"), lambda _: waiting.set())
    assert second == first.result()
    assert (second / "program").exists()


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
def test_fetched_java_trusts_what_the_system_trusts(on_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", where())
    prefix = programs.cached("java-25", lambda directory: (directory / "bin").mkdir())
    on_path("fetched-mvn", 'echo "$JAVA_HOME $MAVEN_OPTS" > seen').rename(prefix / "bin/mvn")

    directory = programs.kafka_jars().parent

    java_home, option = (directory / "seen").read_text().split()[:2]
    assert java_home == str(prefix / "lib/jvm")
    store = (directory / option.removeprefix("-Djavax.net.ssl.trustStore=")).read_bytes()
    entries = pkcs12.load_pkcs12(store, None).additional_certs
    trusted = {entry.certificate.public_bytes(Encoding.DER) for entry in entries}
    assert trusted == set(ssl.create_default_context().get_ca_certs(binary_form=True))
