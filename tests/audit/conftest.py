import ssl
from types import SimpleNamespace

import pytest
import trustme

from tests.audit.topic import Topic
from toolbus_consumers import delivery, forwarder


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(delivery, "FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(delivery, "LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(forwarder, "LINGER_SECONDS", 0)


@pytest.fixture
async def topic(kafka, fleet_name, tmp_path):
    async with Topic(kafka.bootstrap, fleet_name, tmp_path) as topic:
        yield topic


@pytest.fixture
def tls(tmp_path):
    """A private CA, and a certificate of it for loopback."""
    ca = trustme.CA()
    certificate = ca.issue_cert("127.0.0.1")
    files = SimpleNamespace(ca=tmp_path / "ca.pem", certificate=tmp_path / "certificate.pem")
    ca.cert_pem.write_to_path(files.ca)
    certificate.private_key_and_cert_chain_pem.write_to_path(files.certificate)
    files.server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(files.server)
    return files
