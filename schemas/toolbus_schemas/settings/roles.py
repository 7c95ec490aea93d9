"""The settings of each role. The descriptions are shown in errors and in the manual."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    DirectoryPath,
    Field,
    PrivateAttr,
    SecretStr,
    field_validator,
    model_validator,
)

from toolbus_schemas.settings.base import Settings
from toolbus_schemas.topics import NAME, NAME_RULE

_SERVER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?")
_REDIS_URL = re.compile(
    r"redis(?P<tls>s)?(\+(?P<mode>sentinel|cluster))?://"
    r"((?P<username>[^][:@/?#]*)(:(?P<password>[^][/?#]*))?@)?"
    r"(?P<servers>[^/?@]+)(/(?P<path>[^?@]*))?(\?[^@]*)?"
)
_OAUTH = ("kafka_oauth_url", "kafka_oauth_client_id", "kafka_oauth_client_secret", "kafka_oauth_scope")
_SENTINEL_LOGIN = ("redis_sentinel_username", "redis_sentinel_password")


def _name(value: str) -> str:
    if not NAME.fullmatch(value):
        raise ValueError(f"use {NAME_RULE}")
    return value


def _not_content(path: Path) -> Path:
    # Later errors show the path, so a key pasted in its place must stop here.
    if re.search(r'[{"\n]|-----BEGIN', str(path)) or any(len(part) > 255 for part in path.parts):
        raise ValueError("give the file's path, not its content")
    return path.expanduser()


def _exists(path: Path) -> Path:
    if not path.is_file():
        raise ValueError("there is no file at that path")
    return path


def _is_server(text: str) -> bool:
    match = _SERVER.fullmatch(text)
    return match is not None and 0 < int(match["port"] or 1) < 65536


Name = Annotated[str, AfterValidator(_name)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
KeyFile = Annotated[Path, AfterValidator(_not_content)]
File = Annotated[KeyFile, AfterValidator(_exists)]
_UPPER = BeforeValidator(lambda value: str(value).upper())
_LOWER = BeforeValidator(lambda value: str(value).lower())
Mechanism = Annotated[Literal["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN", "OAUTHBEARER"], _UPPER]


class FleetSettings(Settings):
    fleet: Name = Field("toolbus", description="The fleet's name, which prefixes its topics and Redis keys.")


class IssuerSettings(FleetSettings):
    issuer_keys: KeyFile = Field(description="The path of the issuer's key file, which signs sessions.")


class ShellSettings(FleetSettings):
    """Who `toolbus call` and the other commands act as."""

    session: SecretStr | None = Field(None, description="A session from `toolbus sessions issue`.")
    tenant: str | None = Field(None, description="The tenant, for a command that is given no --tenant.")
    roles: str | None = Field(
        None, description="Roles, separated by commas, for a command that is given no --role."
    )


class KafkaSettings(FleetSettings):
    kafka: str = Field(description="Kafka's bootstrap servers, as host:port, separated by commas.")
    kafka_tls: bool | None = Field(
        None, description="Whether to use TLS. Unset, it is on when a certificate file or SASL is set."
    )
    kafka_ca_file: File | None = Field(
        None, description="A PEM file of the CAs that sign the brokers' certificates; unset, the system's."
    )
    kafka_cert_file: File | None = Field(None, description="The client's PEM certificate, for mutual TLS.")
    kafka_key_file: File | None = Field(
        None, description="That certificate's PEM key, unless the certificate file holds it."
    )
    kafka_key_password: SecretStr | None = Field(None, description="The password of an encrypted key.")
    kafka_sasl: Mechanism | None = Field(
        None, description="The SASL mechanism: SCRAM-SHA-256, SCRAM-SHA-512, PLAIN or OAUTHBEARER."
    )
    kafka_username: str | None = Field(None, description="The user, for SCRAM and PLAIN.")
    kafka_password: SecretStr | None = Field(None, description="The password, for SCRAM and PLAIN.")
    kafka_token_file: File | None = Field(
        None, description="A file with the OAUTHBEARER token, read again for each connection."
    )
    kafka_oauth_url: str | None = Field(
        None, description="The endpoint that gives OAUTHBEARER tokens for client credentials."
    )
    kafka_oauth_client_id: str | None = Field(None, description="The client id for that endpoint.")
    kafka_oauth_client_secret: SecretStr | None = Field(
        None, description="The client secret for that endpoint."
    )
    kafka_oauth_scope: str | None = Field(None, description="The scope to ask that endpoint for.")
    kafka_session_seconds: float = Field(
        8, ge=1, le=300, description="How long a dead member of a consumer group keeps its partitions."
    )
    create_topics: bool = Field(
        False, description="Whether a client creates its own results topic. `toolbus dev` turns it on."
    )

    @property
    def bootstrap_servers(self) -> list[str]:
        return self.kafka.split(",")

    @property
    def uses_tls(self) -> bool:
        if self.kafka_tls is not None:
            return self.kafka_tls
        return bool(self.kafka_ca_file or self.kafka_cert_file or self.kafka_sasl)

    @field_validator("kafka")
    @classmethod
    def _check_servers(cls, value: str) -> str:
        servers = value.replace(",", " ").split()
        if not servers or not all(map(_is_server, servers)):
            raise ValueError("write each server as host:port, with no scheme or password")
        return ",".join(servers)

    @field_validator("kafka_oauth_url")
    @classmethod
    def _check_endpoint(cls, value: str | None) -> str | None:
        if value is not None:
            url = urlsplit(value)
            local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
            if not (local or (url.scheme == "https" and url.hostname)) or url.username:
                raise ValueError("use an https:// address with no password in it")
        return value

    @model_validator(mode="after")
    def _check_kafka(self) -> Self:
        if self.kafka_tls is False:
            self._refuse(("kafka_ca_file", "kafka_cert_file"), "TOOLBUS_KAFKA_TLS is false")
        self._needs("kafka_key_file", "kafka_cert_file")
        self._needs("kafka_key_password", "kafka_cert_file")
        mechanism = f"TOOLBUS_KAFKA_SASL is {self.kafka_sasl or 'not set'}"
        if self.kafka_sasl in (None, "OAUTHBEARER"):
            self._refuse(("kafka_username", "kafka_password"), mechanism)
        else:
            self._needs("kafka_sasl", "kafka_username", "kafka_password")
        if self.kafka_sasl != "OAUTHBEARER":
            self._refuse(("kafka_token_file", *_OAUTH), mechanism)
        elif self.kafka_token_file:
            self._refuse(_OAUTH, "so is TOOLBUS_KAFKA_TOKEN_FILE")
        elif self.kafka_oauth_url:
            self._needs("kafka_oauth_url", "kafka_oauth_client_id", "kafka_oauth_client_secret")
        else:
            raise ValueError(f"{mechanism}: set TOOLBUS_KAFKA_TOKEN_FILE or TOOLBUS_KAFKA_OAUTH_URL")
        return self


class ClientSettings(KafkaSettings):
    service: Name | None = Field(None, description="The agent service's name, which picks its results topic.")


class WatchedSettings(KafkaSettings):
    http_host: str = Field("127.0.0.1", description="The address that probes and metrics are served on.")
    http_port: int | None = Field(
        None, ge=0, le=65535, description="The port for probes and metrics; unset, they are not served."
    )


class AuditSettings(WatchedSettings):
    auditor_keys: KeyFile = Field(description="The path of the key file that verifies the audit log.")


class ExecutorSettings(WatchedSettings):
    executor_keys: KeyFile = Field(description="The path of the executors' key file.")
    redis: SecretStr = Field(
        description="Redis's URL: redis://host:port, redis+sentinel://host:port,host:port/MASTER or "
        "redis+cluster://host:port,host:port. Write rediss in place of redis for TLS."
    )
    redis_username: str | None = Field(None, description="The Redis ACL user.")
    redis_password: SecretStr | None = Field(None, description="The Redis password.")
    redis_sentinel_username: str | None = Field(None, description="The sentinels' own ACL user.")
    redis_sentinel_password: SecretStr | None = Field(None, description="The sentinels' own password.")
    redis_ca_file: File | None = Field(
        None, description="A PEM file of the CAs for Redis's certificate. The system's stay trusted too."
    )
    redis_cert_file: File | None = Field(None, description="The client's PEM certificate, for mutual TLS.")
    redis_key_file: File | None = Field(
        None, description="That certificate's PEM key, unless the certificate file holds it."
    )
    lease_seconds: float = Field(
        8, gt=0, description="How long a dead executor keeps its calls before another takes them over."
    )
    max_calls: int = Field(
        8192,
        ge=1,
        description="The most calls waiting and running in one executor. "
        "A call counts once for each started 8 KiB.",
    )
    tenant_calls: int = Field(
        2048, ge=1, description="The most of those for one tenant. Unset, at most a quarter of them."
    )
    tool_calls: int = Field(
        4096, ge=1, description="The most of those for one tool. Unset, at most half of them."
    )
    queue_seconds: float = Field(
        5, ge=0, description="How long a call may wait for its turn before it gets RATE_LIMITED."
    )
    drain_seconds: float | None = Field(
        None, ge=0, description="How long a stopping executor waits for running calls; unset, until they end."
    )
    stall_seconds: float = Field(
        30, ge=1, description="How long the event loop may be blocked before the liveness probe fails."
    )
    tool_secrets_dir: DirectoryPath | None = Field(
        None, description="A folder with one file for each secret that tools ask for."
    )
    log_level: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], _UPPER] = Field(
        "INFO", description="The lowest level that is logged: DEBUG, INFO, WARNING or ERROR."
    )
    log_format: Annotated[Literal["json", "text"], _LOWER] = Field(
        "json", description="How log lines are written: json or text."
    )

    _redis_login: list[str] = PrivateAttr(["", ""])

    def redis_login(self) -> list[str]:
        """The user and the password as they are now, each from its own setting or from the URL."""
        url, now = map(_REDIS_URL.fullmatch, (self.redis.get_secret_value(), self.current("redis")))
        # The address is read only at the start, and another server's login must not go there.
        if url and now and all(url[part] == now[part] for part in ("tls", "mode", "servers", "path")):
            parts = ("username", "password")
            self._redis_login = [self.current(f"redis_{p}") or unquote(now[p] or "") for p in parts]
        return self._redis_login

    def sentinel_login(self) -> list[str]:
        return [self.current(field) for field in _SENTINEL_LOGIN]

    @model_validator(mode="after")
    def _check_redis(self) -> Self:
        url = _REDIS_URL.fullmatch(self.redis.get_secret_value())
        if url is None or not all(map(_is_server, url["servers"].split(","))):
            forms = ExecutorSettings.model_fields["redis"].description
            hint = "; percent-encode a password in it" if "@" in self.redis.get_secret_value() else ""
            raise ValueError(f"TOOLBUS_REDIS cannot be read{hint}. {forms}")
        if url["mode"] is None and "," in url["servers"]:
            raise ValueError("TOOLBUS_REDIS lists several servers: use redis+sentinel:// or redis+cluster://")
        if url["mode"] != "sentinel":
            self._refuse(_SENTINEL_LOGIN, "TOOLBUS_REDIS is not a redis+sentinel:// URL")
        elif not url["path"]:
            raise ValueError("TOOLBUS_REDIS names no master: end it with /MASTER")
        if not url["tls"]:
            self._refuse(("redis_ca_file", "redis_cert_file"), "TOOLBUS_REDIS does not start with rediss")
        for part in ("username", "password"):
            if url[part]:
                self._refuse([f"redis_{part}"], f"TOOLBUS_REDIS holds a {part} too")
        self._needs("redis_key_file", "redis_cert_file")
        self.redis_login()  # while the file still names this address
        return self

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        for field, parts in (("tenant_calls", 4), ("tool_calls", 2)):
            if field not in self.model_fields_set:
                # A lowered total must not let one tenant or tool fill the executor.
                setattr(self, field, min(getattr(self, field), max(1, self.max_calls // parts)))
            elif getattr(self, field) > self.max_calls:
                raise ValueError(f"{self.variable(field)} is above TOOLBUS_MAX_CALLS: change one of them")
        return self


ROLES: tuple[type[Settings], ...] = (
    IssuerSettings,
    ClientSettings,
    ExecutorSettings,
    AuditSettings,
    ShellSettings,
)
