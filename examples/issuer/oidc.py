"""Verifying an OIDC provider's tokens."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated

import httpx
from joserfc import jws, jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, HttpUrl, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict
from starlette.exceptions import HTTPException

log = logging.getLogger("issuer")

# The algorithm is never the token's own choice. Providers add headers of their own.
SIGNATURES = jws.JWSRegistry(algorithms=["RS256", "ES256"], strict_check_header=False)
KEYS_SECONDS = 300  # how long a key that the provider withdrew still works
REFETCH_SECONDS = 10  # so that tokens with made-up key ids cannot flood the provider
MAX_KEYS_BYTES = 256 * 1024
LEEWAY_SECONDS = 30

Id = Annotated[str, Field(min_length=1, max_length=128)]


def _private(url: HttpUrl) -> HttpUrl:
    if url.scheme != "https" and url.host not in ("127.0.0.1", "localhost", "[::1]"):
        raise ValueError("use https: whoever can alter these keys can be any user")
    return url


class Provider(BaseSettings):
    """OIDC_ISSUER, OIDC_AUDIENCE, OIDC_JWKS_URL and OIDC_SERVICES."""

    model_config = SettingsConfigDict(env_prefix="OIDC_")

    issuer: str = Field(min_length=1)
    audience: str = Field(min_length=1)
    jwks_url: Annotated[HttpUrl, AfterValidator(_private)]
    services: dict[str, str]  # the agent service of each OAuth client, as JSON: {"client id": "service"}


class Identity(BaseModel):
    """The claims that a session is made from. Give them aliases if your provider names them otherwise."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    sub: Id
    tenant: Id
    roles: list[Id] = Field([], max_length=100)
    azp: str
    exp: float


def unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


class Verifier:
    def __init__(self, provider: Provider, clock: Callable[[], float] = time.time) -> None:
        self._provider, self._clock = provider, clock
        self._keys = KeySet([])
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def verify(self, token: str) -> Identity:
        try:
            header = jws.extract_compact(token.encode(), registry=SIGNATURES).protected
            keys = await self._keys_with(header.get("kid"))
            claims = jwt.decode(token, keys, registry=SIGNATURES).claims  # which checks no claim
            jwt.JWTClaimsRegistry(
                now=int(self._clock()),
                leeway=LEEWAY_SECONDS,
                iss={"essential": True, "value": self._provider.issuer},
                aud={"essential": True, "value": self._provider.audience},
            ).validate(claims)
            return Identity.model_validate(claims)
        except ValidationError as error:
            names = ", ".join(str(problem["loc"][0]) for problem in error.errors()[:5])
            raise unauthorized(f"These claims of the token are missing or not valid: {names}.") from None
        except (JoseError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise unauthorized(f"The token is not valid ({type(error).__name__}).") from None

    async def _keys_with(self, key_id: object) -> KeySet:
        """A key id that is new here may mean that the provider has rotated its keys."""
        if self._stale() or all(key.kid != key_id for key in self._keys):
            async with self._fetching:
                if self._clock() - self._tried_at >= REFETCH_SECONDS:
                    self._tried_at = self._clock()
                    try:
                        self._keys, self._fetched_at = await self._fetch(), self._tried_at
                    except Exception as error:
                        log.error("The provider's keys cannot be read: %r", error)
        if self._stale():
            raise HTTPException(503, "The provider's keys cannot be read.")
        return self._keys

    def _stale(self) -> bool:
        return self._clock() - self._fetched_at > KEYS_SECONDS

    async def _fetch(self) -> KeySet:
        url = str(self._provider.jwks_url)
        async with asyncio.timeout(5), httpx.AsyncClient() as http, http.stream("GET", url) as response:
            body = await read_up_to(MAX_KEYS_BYTES, response.raise_for_status().aiter_bytes())
        return KeySet.import_key_set(json.loads(body))


async def read_up_to(limit: int, chunks: AsyncIterator[bytes]) -> bytearray:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The body is over {limit} bytes.")
    return body
