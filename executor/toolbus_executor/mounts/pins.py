"""The lock file: each mounted tool's definition, as the operator accepted it.

It is deployed with the toolbox's code, so every executor holds an upstream server to the same definitions.
"""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from toolbus_schemas.settings import SettingsError


class UpstreamError(Exception):
    """A mounted server did not give its tools."""


class Pin(BaseModel):
    description: str
    inputSchema: dict[str, Any]
    outputSchema: dict[str, Any] | None

    @property
    def text(self) -> str:
        """In ASCII, so that invisible characters show in a review."""
        return json.dumps(self.model_dump(), indent=2, sort_keys=True)

    @property
    def digest(self) -> str:
        return sha256(self.text.encode()).hexdigest()[:32]


class _Lock(BaseModel):
    version: Literal[1]
    servers: dict[str, dict[str, Pin]]


def read_pins(path: Path, server: str) -> dict[str, Pin]:
    return _read(path).servers.get(server, {})


def write_pins(path: Path, server: str, pins: dict[str, Pin]) -> None:
    lock = _read(path)
    lock.servers[server] = pins
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.write_text(json.dumps(lock.model_dump(), indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None


def _read(path: Path) -> _Lock:
    try:
        return _Lock.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return _Lock(version=1, servers={})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
    except (OSError, UnicodeDecodeError) as error:
        cause = str(error)
    raise SettingsError(f"The lock file {path} cannot be read: {cause}.")
