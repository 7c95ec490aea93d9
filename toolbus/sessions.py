"""Sessions, and the issuer that signs them."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from toolbus_schemas.envelope import (
    Claims,
    Kind,
    decode_base64,
    encode_base64,
    sign_envelope,
    unverified_claims,
)
from toolbus_schemas.ids import session_tag
from toolbus_schemas.keys import KeyFile, Keys
from toolbus_schemas.sealing import SESSION_KEY_BYTES
from toolbus_schemas.settings import FleetSettings, IssuerSettings

_FORMAT = "tbs1"
_MAX_TTL_SECONDS = 24 * 3600
_KEYWORDS = {"sub": "user", "sid": "session_id", "ext": "claims"}  # for claims


class InvalidClaim(ValueError):
    """Its message starts with the keyword of `issue`, and a colon."""


class Session:
    """A signed envelope and its key. A secret: whoever holds it acts as its user until it expires."""

    __slots__ = ("_claims", "_envelope", "_key", "_tag")

    def __init__(self, envelope: bytes, key: bytes, claims: Claims) -> None:
        self._envelope, self._key, self._claims = envelope, key, claims
        self._tag = session_tag(claims.tenant, claims.sid)

    @property
    def id(self) -> str:
        return self._claims.sid

    @property
    def tenant(self) -> str:
        return self._claims.tenant

    @property
    def user(self) -> str:
        return self._claims.sub

    @property
    def roles(self) -> tuple[str, ...]:
        return self._claims.roles

    @property
    def service(self) -> str:
        return self._claims.service

    @property
    def kind(self) -> Kind:
        return self._claims.kind

    @property
    def expires_at(self) -> int:
        """Unix seconds."""
        return self._claims.exp

    def dumps(self) -> str:
        """For handing it from the issuer to an agent service, over a private channel."""
        return f"{_FORMAT}.{encode_base64(self._key)}.{self._envelope.decode()}"

    @staticmethod
    def loads(text: str) -> Session:
        try:
            version, key, envelope = text.strip("\ufeff \t\r\n").split(".", 2)
            session = Session(envelope.encode(), decode_base64(key), unverified_claims(envelope.encode()))
            if version == _FORMAT and len(session._key) == SESSION_KEY_BYTES:
                return session
        except ValueError:
            pass
        raise ValueError(f"This is not a whole session from Session.dumps(); those start with '{_FORMAT}.'.")

    def __repr__(self) -> str:
        return (
            f"Session(id={self.id!r}, tenant={self.tenant!r}, user={self.user!r}, service={self.service!r})"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A session is a secret, so it is not pickled or checkpointed. Use dumps() on purpose."
        )

    def __copy__(self) -> Session:
        return self

    def __deepcopy__(self, memo: object) -> Session:
        return self


class Issuer:
    """Belongs in trusted middleware: whoever has its key can be any user of any tenant."""

    def __init__(
        self,
        *,
        keys: Path | str | Keys | None = None,
        fleet: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._clock = clock
        self._keys: Keys | KeyFile
        if isinstance(keys, Keys):
            self._keys, self._fleet = keys, fleet or FleetSettings.load().fleet
        else:
            settings = IssuerSettings.load(issuer_keys=keys, fleet=fleet)
            self._keys, self._fleet = KeyFile(settings.issuer_keys, "issuer"), settings.fleet

    def issue(
        self,
        *,
        tenant: str,
        user: str,
        roles: Iterable[str],
        service: str,
        session_id: str | None = None,
        ttl: float | timedelta = 900,
        kind: Kind = "agent",
        claims: Mapping[str, Any] | None = None,
        tools: Iterable[str] | None = None,
        max_rounds: int | None = None,
        max_calls: int | None = None,
        max_session_calls: int | None = None,
        untrusted: bool = False,
    ) -> Session:
        """A new session, or with `session_id` a new envelope for an existing one."""
        if isinstance(roles, str | Mapping) or isinstance(tools, str | Mapping):
            raise ValueError("roles and tools are lists of names, not one string or a mapping.")
        seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if not 0 < seconds <= _MAX_TTL_SECONDS:
            raise ValueError("ttl must be above 0 and at most a day. Renew a session to keep it longer.")
        keys, now = self._keys.current(), self._clock()
        try:
            signed = Claims(
                iss=keys.active("signing").issuer,
                aud=self._fleet,
                iat=int(now),
                exp=math.ceil(now + seconds),
                sid=os.urandom(12).hex() if session_id is None else session_id,
                tenant=tenant,
                sub=user,
                roles=tuple(roles),
                service=service,
                kind=kind,
                ext=dict(claims) if claims else None,
                tools=None if tools is None else frozenset(tools),
                max_rounds=max_rounds,
                max_calls=max_calls,
                max_session_calls=max_session_calls,
                untrusted=untrusted,
            )
        except ValidationError as error:
            problem = error.errors()[0]
            claim = str(problem["loc"][0])
            raise InvalidClaim(f"{_KEYWORDS.get(claim, claim)}: {problem['msg']}.") from None
        key = os.urandom(SESSION_KEY_BYTES)
        return Session(sign_envelope(signed, key, keys), key, signed)
