"""One broker with its authorizer on, and a listener for each way to connect.

To use it elsewhere, import the `secured` fixture into the test module or its conftest.py.
"""

import asyncio
import base64
import datetime
import ipaddress
import json
import struct
import time
from contextlib import aclosing

import pytest
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
)

from toolbus.local.servers import Kafka
from toolbus_schemas.bus.cluster import Cluster
from toolbus_schemas.settings import KafkaSettings

# These may do nothing until they are granted ACLs. The user "admin" may do everything.
USERS = ["executor", "auditor", "research", "billing", "greedy"]
KEY_PASSWORD = "key-password"

_MODULES = "org.apache.kafka.common.security"
_RESOURCES = {"topic": 2, "group": 3}
_PATTERNS = {"literal": 3, "prefixed": 4}
_OPERATIONS = {"Read": 3, "Write": 4}
_ALLOW = 3


def password(user):
    return f"{user}-password"


def token(user, seconds=600):
    """An unsigned JWT, which is what Kafka's own OAUTHBEARER validator takes."""
    parts = [{"alg": "none"}, {"sub": user, "iat": time.time() - 5, "exp": time.time() + seconds}]
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)


class Authority:
    def __init__(self, directory, name):
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.file = self._sign(name, self._key, [x509.BasicConstraints(True, None), usage])

    def issue(self, name, key_password=None):
        """The paths of a certificate for 127.0.0.1 and of its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        encryption = BestAvailableEncryption(key_password.encode()) if key_password else NoEncryption()
        key_file = self._directory / f"{name}.key"
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption))
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        return self._sign(name, key, [hosts]), key_file

    def _sign(self, name, key, extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in [
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        file = self._directory / f"{name}.pem"
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
        return file


class Secured(Kafka):
    """Listeners: PLAINTEXT (an administrator), SSL, SASL_SSL and SASL_PLAINTEXT.

    On SSL, a client with no certificate is an administrator too; with one, it is `User:CN=name`.
    """

    def __init__(self, directory):
        self.authority = Authority(directory, "authority")
        certificate, key = self.authority.issue("broker")
        (directory / "keystore.pem").write_bytes(key.read_bytes() + certificate.read_bytes())
        plain_users = " ".join(f'user_{user}="{password(user)}"' for user in ["admin", *USERS])
        logins = {
            "scram-sha-256": "scram.ScramLoginModule required",
            "scram-sha-512": "scram.ScramLoginModule required",
            "plain": f"plain.PlainLoginModule required {plain_users}",
            "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="b"',
        }
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": directory / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.authority.file,
            "ssl.client.auth": "requested",
            "listener.name.sasl_ssl.sasl.enabled.mechanisms": ",".join(logins).upper(),
            "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            # So that a test sees the broker end a session, as it does when a token expires.
            "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 1000,
            "listener.name.sasl_plaintext.scram-sha-512.connections.max.reauth.ms": 1000,
        }
        for listener in ("sasl_ssl", "sasl_plaintext"):
            for mechanism, login in logins.items():
                properties[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = f"{_MODULES}.{login};"
        scram = [("SCRAM-SHA-256", "admin"), *(("SCRAM-SHA-512", user) for user in ["admin", *USERS])]
        super().__init__(
            directory,
            properties=properties,
            listeners=["SSL", "SASL_SSL", "SASL_PLAINTEXT"],
            format_arguments=[
                f"--add-scram={kind}=[name={user},password={password(user)}]" for kind, user in scram
            ],
        )

    def tls(self, listener="SSL"):
        """Settings, as keyword arguments."""
        return {"kafka": self.bootstrap_for(listener), "kafka_ca_file": self.authority.file}

    def login(self, user, mechanism="SCRAM-SHA-512"):
        """Settings, as keyword arguments."""
        credentials = {"kafka_sasl": mechanism, "kafka_username": user, "kafka_password": password(user)}
        return self.tls("SASL_SSL") | credentials

    async def grant(self, user, acls):
        """Give a user these ACLs, each as `toolbus topics print --json` lists it."""
        async with aclosing(Cluster(KafkaSettings(kafka=self.bootstrap))) as cluster:
            for acl in acls:
                resource = _RESOURCES[acl["resource"]], acl["name"], _PATTERNS[acl["pattern"]]
                request = CreateAclsRequest(
                    *resource, f"User:{user}", "*", _OPERATIONS[acl["operation"]], _ALLOW
                )
                response = await cluster.send(cluster.nearest, request)
                assert response.creation_responses[0][0] == 0, response

    async def limit(self, user, quota, rate):
        """Set a quota with AlterClientQuotas version 0, which aiokafka lacks."""
        kind, name, key = (struct.pack(">h", len(text)) + text.encode() for text in ("user", user, quota))
        request = struct.pack(">hhihii", 49, 0, 1, 0, 1, 1) + kind + name
        request += struct.pack(">i", 1) + key + struct.pack(">d??", rate, False, False)
        reader, writer = await asyncio.open_connection(*self.bootstrap.split(":"))
        writer.write(struct.pack(">i", len(request)) + request)
        assert (await reader.readexactly(18))[16:] == b"\0\0"
        writer.close()


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Secured(tmp_path_factory.mktemp("secured")) as broker:
        yield broker
        broker.kill()
