"""The settings of `toolbus mcp`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from toolbus_schemas.settings import ClientSettings
from toolbus_schemas.settings.roles import File

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")

_Names = Annotated[
    list[str],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]


class McpSettings(ClientSettings):
    session: SecretStr | None = Field(None, description="The session to serve, from Session.dumps().")
    mcp_session_file: File | None = Field(
        None, description="A file with that session. It is read for each request, so it can be renewed."
    )
    mcp_token: SecretStr | None = Field(
        None, min_length=32, description="The bearer token that opens that session over HTTP."
    )
    mcp_host: str = Field("127.0.0.1", description="The address that HTTP is served on.")
    mcp_port: int = Field(8750, ge=0, le=65535, description="The port that HTTP is served on.")
    mcp_allowed_hosts: _Names = Field(
        [], description="The Host headers that clients send, such as mcp.example.com or mcp.internal:*."
    )
    mcp_allowed_origins: _Names = Field(
        [], description="The web origins whose pages may call, such as https://app.example.com."
    )

    @property
    def hosts(self) -> list[str]:
        return [*self.mcp_allowed_hosts, *LOOPBACK, *(f"{host}:*" for host in LOOPBACK)]

    @property
    def url_host(self) -> str:
        return f"[{self.mcp_host}]" if ":" in self.mcp_host else self.mcp_host

    @model_validator(mode="after")
    def _check_mcp(self) -> Self:
        if self.session:
            self._refuse(["mcp_session_file"], "so is TOOLBUS_SESSION")
        elif not self.mcp_session_file:
            self._refuse(["mcp_token"], "neither TOOLBUS_SESSION nor TOOLBUS_MCP_SESSION_FILE is")
        if self.url_host not in LOOPBACK and not self.mcp_allowed_hosts:
            raise ValueError("TOOLBUS_MCP_HOST is not loopback: set TOOLBUS_MCP_ALLOWED_HOSTS too")
        return self
