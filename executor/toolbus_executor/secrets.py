"""The values behind `ctx.secret`, from mounted files and the environment.

The first that is given wins:

1. the tenant's own: the file `DIR/<tenant>/<name>`, then `TOOLBUS_SECRET_<NAME>__<TENANT>`
2. the shared one: the file `DIR/<name>`, then `TOOLBUS_SECRET_<NAME>`, then `<name>` or `<NAME>`

`<NAME>` is the name in capitals, with `_` for `-` and `.`. A variable belongs to exactly one tenant: a
`<TENANT>` of only capitals, digits and `_` is read in lower case with hyphens (`ACME_EU` is `acme-eu`),
and any other as it is written (`acme_eu`, `Acme`). A tenant whose name is all capitals needs a file.
"""

import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from toolbus_schemas.ids import MAX_DEADLINE_SECONDS
from toolbus_schemas.redaction import Redactor
from toolbus_schemas.settings.sources import SECRET_PREFIX
from toolbus_schemas.text import visible

REFRESH_SECONDS = 2.0
REPLACED_SECONDS = MAX_DEADLINE_SECONDS  # of redacting a value that a call may still hold

# No doubled separator: `__` marks where the tenant starts.
_NAME = re.compile(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*")
_CAPITALS = re.compile(r"[A-Z0-9_]+")

log = logging.getLogger("toolbus")

# A secret's name and its tenant, which is None for the shared value.
_Key = tuple[str, str | None]


@dataclass(frozen=True)
class _Unusable:
    """A value that was given but cannot be read. It must not let a tenant fall back to the shared one."""

    reason: str


class Secrets:
    """Every declared secret, held in memory. A thread reads the files again every few seconds."""

    def __init__(
        self, names: Iterable[str], directory: Path | None, environ: Mapping[str, str] = os.environ
    ) -> None:
        self._names = sorted(set(names))
        check_secret_names(self._names)
        self._directory = directory
        self._variables = _read_variables(self._names, environ)
        self._files: dict[_Key, str | _Unusable] = {}
        self._last_read: dict[str, float] = {}  # by value
        self._problems: set[_Unusable] = set()
        self._lock = threading.Lock()
        self._lookalikes = {(name, _capitals(tenant)): tenant for name, tenant in self._variables if tenant}
        self.redactor = Redactor(self._variables.values())
        if directory is not None and self._names:
            self.refresh()
            threading.Thread(
                target=_keep_fresh, args=(weakref.ref(self),), name="toolbus-secrets", daemon=True
            ).start()

    def get(self, name: str, tenant: str) -> str:
        files = self._files
        value = files.get((name, tenant)) or self._variables.get((name, tenant))
        if value is None:
            self._warn_of_lookalike(name, tenant)
            value = files.get((name, None)) or self._variables.get((name, None))
        if isinstance(value, str):
            return value
        reason = value.reason if value else f"looked for {', '.join(self._places(name, tenant))}"
        raise LookupError(visible(f'Secret "{name}" has no value for tenant "{tenant}": {reason}.', 1000))

    def missing(self) -> list[str]:
        """The names that have no usable value, shared or for any tenant."""
        values = self._variables | self._files
        given = {name for (name, _), value in values.items() if isinstance(value, str)}
        return [name for name in self._names if name not in given]

    def refresh(self) -> None:
        """Read the files now."""
        if self._directory is None:
            return
        with self._lock:
            files = _read_files(self._names, self._directory, self._files)
            problems = {key: value for key, value in files.items() if isinstance(value, _Unusable)}
            for key, problem in problems.items():
                # A file that is being rewritten is empty for a moment.
                files[key] = self._files.get(key, problem)
                if problem not in self._problems:
                    kept = " Its last value stays in use." if isinstance(files[key], str) else ""
                    log.warning("A secret cannot be read: %s.%s", visible(problem.reason, 1000), kept)
            self._problems = set(problems.values())
            now = time.monotonic()
            self._last_read = {v: at for v, at in self._last_read.items() if now - at < REPLACED_SECONDS}
            self._last_read |= {value: now for value in files.values() if isinstance(value, str)}
            # The redactor learns a value before any handler can.
            self.redactor.hide([*self._variables.values(), *self._last_read])
            self._files = files

    def _places(self, name: str, tenant: str) -> list[str]:
        variable = SECRET_PREFIX + _capitals(name)
        suffixes = [suffix for suffix in (_capitals(tenant), tenant) if _tenant_of(suffix) == tenant]
        files = [f"{self._directory}/{tenant}/{name}", f"{self._directory}/{name}"] if self._directory else []
        return [*files, *(f"{variable}__{suffix}" for suffix in suffixes[:1]), variable, name]

    def _warn_of_lookalike(self, name: str, tenant: str) -> None:
        if self._lookalikes and (owner := self._lookalikes.pop((name, _capitals(tenant)), None)):
            log.warning(
                'Tenant "%s" has no value of its own for secret "%s". The variable with a similar name '
                'belongs to tenant "%s"; if it was meant for this one, write the exact name or use a file.',
                visible(tenant),
                name,
                visible(owner),
            )


def check_secret_names(names: Iterable[str]) -> None:
    """Raise ValueError unless each name maps to a file and a variable of its own."""
    seen: dict[str, str] = {}
    for name in names:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f'"{visible(name)}" cannot name a secret: use letters and digits, joined by single _ - or .'
            )
        if (other := seen.setdefault(_capitals(name), name)) != name:
            raise ValueError(f'Secrets "{other}" and "{name}" would read the same variable: rename one.')


def _keep_fresh(owner: weakref.ref[Secrets]) -> None:
    while True:
        time.sleep(REFRESH_SECONDS)
        if (secrets := owner()) is None:
            return
        try:
            secrets.refresh()
        except OSError as error:
            log.warning("Secret files cannot be read again; their last values stay in use: %s", error)
        del secrets


def _capitals(text: str) -> str:
    return text.upper().replace("-", "_").replace(".", "_")


def _tenant_of(suffix: str) -> str:
    return suffix.lower().replace("_", "-") if _CAPITALS.fullmatch(suffix) else suffix


def _spelt(variable: str) -> str:
    """Letter case matters only in a tenant's name."""
    start, separator, tenant = variable.partition("__")
    return start.upper() + separator + tenant if start.upper().startswith(SECRET_PREFIX) else variable


def _read_variables(names: list[str], environ: Mapping[str, str]) -> dict[_Key, str]:
    if not names:
        return {}
    given = {_spelt(variable): value.strip("\r\n") for variable, value in environ.items() if value.strip()}
    by_variable = {SECRET_PREFIX + _capitals(name): name for name in names}
    values: dict[_Key, str] = {}
    for variable, name in by_variable.items():
        if shared := given.get(variable) or given.get(name) or given.get(_capitals(name)):
            values[name, None] = shared
    for variable, value in sorted(given.items()):
        start, _, suffix = variable.partition("__")
        if suffix and start in by_variable:
            values[by_variable[start], _tenant_of(suffix)] = value
    return values


def _read_files(names: list[str], directory: Path, known: Container[_Key]) -> dict[_Key, str | _Unusable]:
    # Tenants are matched against this listing, so a tenant's name never becomes part of a path.
    folders: dict[str | None, Path] = {None: directory}
    if directory.is_dir():
        # Kubernetes keeps each version of a mount in a folder named `..something`.
        folders |= {
            path.name: path
            for path in directory.iterdir()
            if (path.is_dir() or (_broken(path) and path.name not in names))
            and not path.name.startswith("..")
        }
    files: dict[_Key, str | _Unusable] = {}
    for tenant, folder in folders.items():
        listed = _listing(folder)
        for name in names:
            # A listing can miss a known file while its folder is being replaced.
            worth_trying = listed is None or name.lower() in listed or (name, tenant) in known
            if worth_trying and (value := _read_file(folder / name)) is not None:
                files[name, tenant] = value
    return files


def _listing(folder: Path) -> set[str] | None:
    """A folder's entries without case, which some file systems ignore. None if only opening can tell."""
    try:
        # With the dot, this also fails for a folder that can be listed but not entered.
        return {entry.casefold() for entry in os.listdir(f"{folder}/.")}  # noqa: PTH208 - Path drops the dot
    except OSError:
        return None


def _read_file(path: Path) -> str | _Unusable | None:
    try:
        value = path.read_text(encoding="utf-8-sig").strip("\n")
    except FileNotFoundError, IsADirectoryError:
        return (
            _Unusable(f"{path} is behind a broken link") if any(map(_broken, (path, path.parent))) else None
        )
    except UnicodeDecodeError:
        return _Unusable(f"{path} is not UTF-8 text")
    except OSError as error:
        return _Unusable(f"{path} cannot be read ({error.strerror})")
    return value if value.strip() else _Unusable(f"{path} is empty")


def _broken(path: Path) -> bool:
    return path.is_symlink() and not path.exists()
