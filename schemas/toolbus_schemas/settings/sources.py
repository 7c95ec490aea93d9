"""Where TOOLBUS_* variables are found: the environment, a folder of secret files, and an env file."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from dotenv.parser import parse_stream

PREFIX = "TOOLBUS_"
ENV_FILE = "TOOLBUS_ENV_FILE"
SECRETS_DIR = "TOOLBUS_SECRETS_DIR"
SECRET_PREFIX = "TOOLBUS_SECRET_"
DEV_ENV_FILE = Path(".toolbus/env")

# What Kubernetes puts into every pod for a Service whose name starts with "toolbus".
_SERVICE_LINK = re.compile(
    r"\w*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)=.*|\w*_PORT=(tcp|udp|sctp)://.*"
)


class SettingsError(ValueError):
    """A setting is missing or wrong. The message names it and the remedy, and holds no secret."""


class Found(NamedTuple):
    value: str
    origin: str
    written: str  # the name, in its own letter case
    file: Path | None = None  # in the folder of secrets, if the value is its content


def find(known: Collection[str], paths: Collection[str]) -> dict[str, Found]:
    """Every TOOLBUS_* variable, by upper-case name. `paths` are the known ones that name a file."""
    return {pair.written.upper(): pair for pair in _find_all(lambda name: name in known, paths)}


def tool_secrets() -> dict[str, str]:
    """The TOOLBUS_SECRET_* variables. Their names keep their case, which tells tenants apart."""

    def wanted(name: str) -> bool:
        return name.upper().startswith(SECRET_PREFIX)

    return {pair.written: pair.value for pair in _find_all(wanted, ()) if wanted(pair.written)}


def _find_all(wanted: Callable[[str], bool], paths: Collection[str]) -> list[Found]:
    """Those that win come last."""
    pairs = (pair for pair in os.environ.items() if not _SERVICE_LINK.fullmatch("=".join(pair)))
    found = _variables(pairs, "the environment")
    if env_file := _last(found, ENV_FILE):
        from_file = _env_file(env_file)
    else:
        from_file = _env_file(DEV_ENV_FILE) if DEV_ENV_FILE.is_file() else []
    folder = _last(from_file + found, SECRETS_DIR)
    return from_file + (_secret_files(folder, wanted, paths) if folder else []) + found


def _last(found: list[Found], name: str) -> Path | None:
    return next((Path(pair.value) for pair in reversed(found) if pair.written.upper() == name), None)


def _variables(pairs: Iterable[tuple[str, str]], origin: str) -> list[Found]:
    # An empty value is how Compose and Helm write "not set".
    return [
        Found(value.strip(), origin, name)
        for name, value in pairs
        if name.upper().startswith(PREFIX) and value.strip()
    ]


def _env_file(path: Path) -> list[Found]:
    pairs = []
    for line in parse_stream(io.StringIO(_read(path, ENV_FILE))):
        if line.error or (line.key and line.value is None):
            text = line.original.string
            number = line.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise SettingsError(f"Line {number} of {path} cannot be read: write it as NAME=value.")
        if line.key and line.value:
            pairs.append((line.key, line.value))
    return _variables(pairs, str(path))


def _secret_files(folder: Path, wanted: Callable[[str], bool], paths: Collection[str]) -> list[Found]:
    try:
        files = [file for file in folder.iterdir() if file.is_file()]
    except OSError as error:
        raise SettingsError(f"{SECRETS_DIR}: cannot list {folder}: {error.strerror}.") from None
    found = []
    for file in files:
        name = PREFIX + file.name.upper().replace("-", "_").removeprefix(PREFIX)
        if name in paths:
            found.append(Found(str(file), str(folder), name))
        elif wanted(name):
            if value := read_secret(file):
                found.append(
                    Found(value, str(folder), file.name if file.name.upper() == name else name, file)
                )
        elif file.name.upper().startswith(PREFIX) and not file.suffix:
            # Another role's secret, or a misspelling. Only its name is needed.
            found.append(Found("unread", str(folder), name))
    return found


def read_secret(file: Path) -> str:
    return _read(file, SECRETS_DIR).strip()


def _read(path: Path, variable: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{variable}: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{variable}: {path} is not UTF-8 text. Save it as UTF-8.") from None
