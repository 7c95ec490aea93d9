"""What all settings classes share: their sources, the check for misspelt names, and plain errors."""

import difflib
import ssl
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import PrivateAttr, SecretStr, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from toolbus_schemas.settings.sources import (
    DEV_ENV_FILE,
    ENV_FILE,
    PREFIX,
    SECRET_PREFIX,
    SECRETS_DIR,
    Found,
    SettingsError,
    find,
    read_secret,
)

# Names under these prefixes are checked only by a class that has a setting there.
_EXTRA_PREFIXES = ("TOOLBUS_SINK_", "TOOLBUS_MCP_", SECRET_PREFIX)
_NOT_FIELDS = (ENV_FILE, SECRETS_DIR)


class Settings(BaseSettings):
    """Read from arguments, then the environment, then TOOLBUS_SECRETS_DIR, then the env file."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, hide_input_in_errors=True, allow_inf_nan=False, defer_build=True
    )
    _files: dict[str, Path] = PrivateAttr(default_factory=dict)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        found = self._find()
        for field in type(self).model_fields.keys() - arguments.keys():
            if (source := found.get(self.variable(field))) and source.file:
                self._files[field] = source.file

    def current(self, field: str) -> str:
        """A credential's text, or "". One from TOOLBUS_SECRETS_DIR is read again, so that it can rotate."""
        with suppress(SettingsError):  # a file that is being replaced may be missing or empty
            if field in self._files and (text := read_secret(self._files[field])):
                return text
        value = getattr(self, field)
        return value.get_secret_value() if isinstance(value, SecretStr) else value or ""

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Read the settings, or raise `SettingsError`. Overrides that are None are ignored."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            problems = [cls._explain(problem) for problem in error.errors(include_input=False)]
        raise SettingsError("\n".join(problems))

    @classmethod
    def variable(cls, field: str) -> str:
        """The TOOLBUS_* name of a field."""
        return (cls.model_config["env_prefix"] + field).upper()

    @classmethod
    def given(cls, field: str) -> str | None:
        """One setting's unchecked text, if any source has it."""
        found = cls._find().get(cls.variable(field))
        return found.value if found else None

    @classmethod
    def _find(cls) -> dict[str, Found]:
        fields = {cls.variable(name): field for name, field in cls.model_fields.items()}
        return find(fields, [name for name, field in fields.items() if _is_path(field.annotation)])

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        fields = {cls.variable(field): field for field in cls.model_fields}
        found = cls._find()
        known = {*_NOT_FIELDS, *fields, *_role_variables()}
        foreign = tuple(p for p in _EXTRA_PREFIXES if not any(name.startswith(p) for name in fields))
        unknown = [
            f"{name} (in {origin}) is not a setting. {_suggest(name, known)}"
            for name, (_, origin, *_) in found.items()
            if name not in known and not name.startswith(foreign)
        ]
        if unknown:
            raise SettingsError("\n".join(unknown))
        values = {field: found[name].value for name, field in fields.items() if name in found}
        return init_settings, InitSettingsSource(settings_cls, values)

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            return f"{message}."
        field = str(problem["loc"][0])
        if field not in cls.model_fields:
            return f"{field} is not a setting of {cls.__name__}. {_suggest(field, cls.model_fields)}"
        meaning = cls.model_fields[field].description or ""
        if problem["type"] == "missing":
            remedy = "Set it, or run `toolbus dev` in this folder."
            if ENV_FILE in cls._find():
                remedy = (
                    f"Set it, or add it to the file of {ENV_FILE}, which is read in place of {DEV_ENV_FILE}."
                )
            return f"{cls.variable(field)} is not set. {meaning} {remedy}"
        return f"{cls.variable(field)}: {message}. {meaning}".strip()

    def load_tls(self, peer: str, password: str = "") -> ssl.SSLContext:
        """A context from the CA, certificate and key files of the settings that start with `peer`."""
        fields = [f"{peer}_{part}_file" for part in ("ca", "cert", "key")]
        ca, cert, key = (getattr(self, field) for field in fields)
        ca_name, cert_name, key_name = map(self.variable, fields)
        need = f"{ca_name} must hold PEM certificates"
        try:
            context = ssl.create_default_context(cafile=ca)
            if cert:
                need = f"{cert_name} must hold a PEM certificate, and it or {key_name} the unencrypted key"
                if (phrase := f"{peer}_key_password") in type(self).model_fields:
                    password, need = (
                        self.current(phrase),
                        f"{need}, or one that {self.variable(phrase)} opens",
                    )
                context.load_cert_chain(cert, key, password)  # with None, OpenSSL would prompt
        except OSError as error:
            raise SettingsError(f"{need}: {error}") from None
        return context

    def _needs(self, field: str, *others: str) -> None:
        """Refuse `field` unless all of `others` are set too."""
        missing = [self.variable(other) for other in others if getattr(self, other) is None]
        if getattr(self, field) is not None and missing:
            raise ValueError(f"{self.variable(field)} needs {' and '.join(missing)}: set that too")

    def _refuse(self, fields: Iterable[str], reason: str) -> None:
        """Refuse whichever of `fields` is set."""
        for field in fields:
            if getattr(self, field) is not None:
                raise ValueError(f"{self.variable(field)} is set, but {reason}: change one of them")


def _role_variables() -> set[str]:
    # Imported late, since the roles are built on this module.
    from toolbus_schemas.settings.roles import ROLES

    return {role.variable(field) for role in ROLES for field in role.model_fields}


def _is_path(annotation: object) -> bool:
    return annotation is Path or any(_is_path(part) for part in get_args(annotation))


def _suggest(name: str, known: Collection[str]) -> str:
    # Compared without the prefix, which would make all names look alike.
    stems = {other.removeprefix(PREFIX): other for other in known}
    stem = name.removeprefix(PREFIX)
    close = (
        difflib.get_close_matches(stem, stems, cutoff=0.8)
        or sorted((other for other in stems if stem.startswith(other)), key=len, reverse=True)
        or difflib.get_close_matches(stem, stems, cutoff=0.5)
    )
    return f"Did you mean {stems[close[0]]}?" if close else "Remove it."
