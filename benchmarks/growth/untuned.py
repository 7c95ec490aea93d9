"""Other shapes of work, each beside the usual reads. They have no targets."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import trustme
from cryptography.hazmat.primitives import serialization

from benchmarks.growth import airline
from benchmarks.growth.lab import Check, Lab, Trial
from benchmarks.growth.shapes import filtered, nested, refused
from benchmarks.load import Job
from benchmarks.rig import Servers
from benchmarks.stats import Figure, number
from benchmarks.workload import Lookup
from toolbus.local.ports import HOST, free_port
from toolbus.local.servers import Kafka, Redis


def beside(lab: Lab, usual: Trial, others: dict[str, Trial]) -> Iterator[Figure]:
    reads, *samples = lab.interleave({f"Reads beside {next(iter(others))}": usual, **others})
    for name, each in zip(others, samples, strict=True):
        rate = median(sample.per_second for sample in each)
        share = rate / median(sample.per_second for sample in reads)
        client, server = (number(median(s.cpu_us[role] for s in each)) for role in ("client", "server"))
        detail = f"{share:.2f} x the usual reads; µs: client {client}, server {server}"
        yield Figure(name, rate, "calls/s", detail=detail)


def shapes(lab: Lab) -> Iterator[Figure]:
    driver = lab.client(lab.executor())
    traced = lab.client(lab.executor(OTEL_TRACES_SAMPLER_ARG="1"))
    others = {
        "Nested arguments": lab.trial(driver, Job(nested)),
        "A filter of ten levels": lab.trial(driver, Job(filtered)),
        "Refusals": lab.trial(driver, Job(refused)),
        "Plain def handlers": lab.trial(driver, Job(Lookup("lookup_plain"))),
        "Every trace sampled": lab.trial(traced, Job()),
    }
    if airline.DATA.exists():
        replayer = lab.rig.driver(lab.rig.executor(lab.fleet(), f"{airline.__name__}:tools"))
        replayer.run(Job(airline.replay, in_flight=32).exactly(len(airline.recorded())))
        others["tau-airline calls"] = lab.trial(replayer, Job(airline.replay))
    else:
        print(f"Skipping the tau-airline calls: there is no {airline.DATA}.", file=sys.stderr)
    yield from beside(lab, lab.trial(driver, Job()), others)


def tls(lab: Lab) -> Iterator[Figure]:
    folder, authority, tls_port = lab.rig.folder(), trustme.CA(), free_port()
    ca_file, identity = folder / "ca.pem", folder / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    issued = authority.issue_cert(HOST)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    # Kafka reads a key only as PKCS #8.
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    identity.write_bytes(key.private_bytes(*form) + issued.cert_chain_pems[0].bytes())

    keystore = {"ssl.keystore.type": "PEM", "ssl.keystore.location": identity}
    kafka = lab.rig.enter_context(Kafka(folder / "kafka", properties=keystore, listeners=["SSL"]))
    config = {
        "tls-port": tls_port,
        "tls-cert-file": identity,
        "tls-key-file": identity,
        "tls-auth-clients": "no",
    }
    redis = lab.rig.enter_context(Redis(folder / "redis", config))
    assert kafka.nodes[0].pid and redis.pid
    env = lab.servers.env | {"TOOLBUS_KAFKA": kafka.bootstrap, "TOOLBUS_REDIS": redis.url}
    own = replace(lab, servers=Servers(env, {"kafka": kafka.nodes[0].pid, "redis": redis.pid}))
    secured = own.executor(
        TOOLBUS_KAFKA=kafka.bootstrap_for("SSL"),
        TOOLBUS_KAFKA_CA_FILE=str(ca_file),
        TOOLBUS_REDIS=f"rediss://{HOST}:{tls_port}",
        TOOLBUS_REDIS_CA_FILE=str(ca_file),
    )
    plain, encrypted = (lab.trial(lab.client(servers), Job()) for servers in (own.executor(), secured))
    yield from beside(lab, plain, {"TLS to Kafka and Redis": encrypted})


CHECKS: list[Check] = [shapes, tls]
