"""Find Java, Kafka and Redis, and fetch what is missing into the user's cache."""

import fcntl
import os
import re
import shutil
import ssl
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from toolbus.local.process import Child, finish

Progress = Callable[[str], None]

KAFKA_VERSION = "4.4.0"
OLDEST_JAVA = 17
OLDEST_REDIS = 7
FETCH_SECONDS = 1800
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def quiet(message: str) -> None:
    """Show no progress."""


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "toolbus"


def redis_server(progress: Progress = quiet) -> Path:
    found = _on_path("redis-server", "--version", r" v=(\d+)", OLDEST_REDIS)
    return found or _conda("redis", "Redis", [f"redis-server>={OLDEST_REDIS}"], progress) / "bin/redis-server"


def java(progress: Progress = quiet) -> Path:
    return _system_java() or _conda_java(progress) / "lib/jvm/bin/java"


def kafka_jars(progress: Progress = quiet, *, tools: bool = False) -> Path:
    """Return the directory of Kafka's jars. `tools` adds the command-line tools, such as AclCommand."""
    # Kafka brings slf4j-api 1.7, and no logger.
    artifacts = [f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36"]
    if tools:
        artifacts.append(f"org.apache.kafka:kafka-tools:{KAFKA_VERSION}")

    def fetch(directory: Path) -> None:
        maven, env = _maven(directory, progress)
        progress(f"Fetching Kafka {KAFKA_VERSION} with Maven into {directory}")
        (directory / "pom.xml").write_text(_pom(artifacts))
        options = [
            "-B",
            "-ntp",
            "--strict-checksums",
            "-Dmaven.repo.local=downloads",
            "-DoutputDirectory=libs",
        ]
        child = Child([str(maven), *options, COPY_DEPENDENCIES], directory, env)
        finish("Fetching Kafka with Maven", child, FETCH_SECONDS)

    return cached(f"kafka{'-tools' if tools else ''}-{KAFKA_VERSION}", fetch, progress) / "libs"


def cached(name: str, fetch: Callable[[Path], None], progress: Progress = quiet) -> Path:
    """Return a directory of the cache, which `fetch` fills once, however many processes ask."""
    directory = cache_directory() / name
    # A mark and not a rename, because conda's packages have their path written into them.
    complete = directory / ".complete-v1"
    if complete.exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (directory.parent / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another process that is fetching {name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            fetch(directory)
            shutil.rmtree(directory / "downloads", ignore_errors=True)
            complete.touch()
    return directory


def _on_path(name: str, flag: str, major_version: str, oldest: int) -> Path | None:
    path = shutil.which(name)
    if path is None:
        return None
    answer = subprocess.run([path, flag], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    version = re.search(major_version, answer.stdout + answer.stderr)
    return Path(path).absolute() if version and int(version[1]) >= oldest else None


def _system_java() -> Path | None:
    return _on_path("java", "-version", r'version "(\d+)', OLDEST_JAVA)


def _conda_java(progress: Progress) -> Path:
    return _conda("java-25", "Java and Maven", ["openjdk=25", "maven=3"], progress)


def _conda(name: str, title: str, specs: list[str], progress: Progress) -> Path:
    def fetch(prefix: Path) -> None:
        progress(f"Fetching {title} from conda-forge into {prefix}")
        script = Path(__file__).with_name("conda.py")
        child = Child([sys.executable, "-P", str(script), str(prefix), *specs], prefix)
        finish(f"Fetching {title} from conda-forge", child, FETCH_SECONDS)

    return cached(name, fetch, progress)


def _maven(directory: Path, progress: Progress) -> tuple[Path, dict[str, str]]:
    """Return Maven, and the environment in which to run it from `directory`."""
    env = dict(os.environ)
    if _system_java() and (found := shutil.which("mvn")):
        return Path(found).absolute(), env
    prefix = _conda_java(progress)
    env["JAVA_HOME"] = str(prefix / "lib/jvm")
    # This Java has a trust store of its own, which lacks any private CA that the system trusts.
    if authorities := ssl.create_default_context().get_ca_certs(binary_form=True):
        (directory / "trust.p12").write_bytes(_trust_store(authorities))
        env["MAVEN_OPTS"] = f"-Djavax.net.ssl.trustStore=trust.p12 {env.get('MAVEN_OPTS', '')}"
    return prefix / "bin/mvn", env


def _trust_store(authorities: list[bytes]) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    entries = []
    for number, der in enumerate(authorities):
        # Some old roots have serial number 0, of which cryptography warns, and which it will come to refuse.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            entries.append(pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(der), b"ca-%d" % number))
    return pkcs12.serialize_java_truststore(entries, NoEncryption())


def _pom(artifacts: list[str]) -> str:
    coordinates = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
    dependencies = "".join(f"<dependency>{coordinates(*each.split(':'))}</dependency>" for each in artifacts)
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{coordinates('toolbus', 'kafka', '1')}"
        f"<dependencies>{dependencies}</dependencies></project>"
    )
