"""The settings of the audit forwarder's sink, named TOOLBUS_SINK_*."""

import ssl
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from toolbus_schemas.settings import Settings, SettingsError
from toolbus_schemas.settings.roles import File, Folder, KeyFile

_LOWER = BeforeValidator(lambda value: str(value).lower())


class FileAuditSettings(Settings):
    """Verifying files needs no Kafka."""

    auditor_keys: KeyFile = Field(description="The path of the key file that verifies the audit log.")


class SinkSettings(Settings):
    sink_url: str | None = Field(
        None, description="The sink's address: https://host:port, or for syslog tls://host:port."
    )
    sink_token: SecretStr | None = Field(None, description="Splunk's HEC token, or an Elasticsearch API key.")
    sink_username: str | None = Field(None, description="The user, for Elasticsearch or OpenSearch.")
    sink_password: SecretStr | None = Field(None, description="That user's password.")
    sink_index: str | None = Field(
        None, description="Splunk's index, or what the names of the daily indices start with."
    )
    sink_ca_file: File | None = Field(
        None, description="A PEM file of the CAs that sign the sink's certificate; unset, the system's."
    )
    sink_cert_file: File | None = Field(None, description="The client's PEM certificate, for mutual TLS.")
    sink_key_file: File | None = Field(
        None, description="That certificate's PEM key, unless the certificate file holds it."
    )
    sink_format: Annotated[Literal["ocsf", "cef"], _LOWER] | None = Field(
        None, description="ocsf or cef, for syslog and standard output."
    )
    sink_folder: Folder | None = Field(None, description="The folder that the file sink writes into.")
    sink_file_bytes: int = Field(
        256 * 1024 * 1024, ge=1, description="The size past which the file sink starts a new file."
    )
    sink_ack_seconds: float = Field(
        300, gt=0, description="How long Splunk may take to acknowledge events before they are sent again."
    )
    sink_parked_folder: Folder = Field(
        Path("toolbus-parked"), description="The folder for events that could not be forwarded."
    )

    @field_validator("sink_token")
    @classmethod
    def _check_token(cls, value: SecretStr | None) -> SecretStr | None:
        # The error of a bad header would show the token.
        if value and not all("!" <= char <= "~" for char in value.get_secret_value()):
            raise ValueError("give the token alone, in ASCII and without spaces")
        return value

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        self._needs("sink_key_file", "sink_cert_file")
        self._needs("sink_username", "sink_password")
        self._needs("sink_password", "sink_username")
        if self.sink_token:
            self._refuse(["sink_username"], "so is TOOLBUS_SINK_TOKEN")
        return self

    def missing(self, field: str) -> SettingsError:
        meaning = SinkSettings.model_fields[field].description
        return SettingsError(f"{self.variable(field)} is not set, and this sink needs it. {meaning}")

    def tls(self) -> ssl.SSLContext:
        return self.load_tls("sink")
