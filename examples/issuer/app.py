"""The service. Give it TOOLBUS_ISSUER_KEYS and the OIDC_* settings, and serve it behind TLS:

    uvicorn --factory examples.issuer.app:create_app

An agent service posts its user's token to /sessions as a bearer token, and reads the answer's `session` with
`Session.loads`. To renew a session, it adds the body {"session_id": "..."}.
"""

import json
import secrets
import time
from collections.abc import Callable
from hashlib import sha256

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from toolbus import Issuer

from .oidc import Identity, Provider, Verifier, read_up_to, unauthorized

SESSION_SECONDS = 900
MAX_BODY_BYTES = 1024


class Wish(BaseModel):
    """All that a caller chooses. Tenant, user, roles and service are the token's, and the kind is fixed."""

    model_config = ConfigDict(extra="forbid")

    session_id: str | None = Field(None, pattern=r"^[0-9a-f]{24}-[0-9a-f]{32}$")


def session_id_for(identity: Identity, renewed: str | None) -> str:
    """An id ends in a digest of its owner, so any replica can tell whose it is, with no database."""
    owner = sha256(json.dumps([identity.tenant, identity.sub, identity.azp]).encode()).hexdigest()[:32]
    if renewed and not renewed.endswith(owner):
        raise HTTPException(403, "That session is not yours.")
    return renewed or f"{secrets.token_hex(12)}-{owner}"


def create_app(
    provider: Provider | None = None, issuer: Issuer | None = None, clock: Callable[[], float] = time.time
) -> Starlette:
    provider, issuer = provider or Provider(), issuer or Issuer()  # type: ignore[call-arg]
    verifier = Verifier(provider, clock)

    async def sessions(request: Request) -> JSONResponse:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise unauthorized("Send the user's OIDC token, as Authorization: Bearer.")
        identity = await verifier.verify(token)
        if identity.azp not in provider.services:
            raise HTTPException(403, "That token's client is not an agent service.")
        try:
            wish = Wish.model_validate_json(await read_up_to(MAX_BODY_BYTES, request.stream()) or b"{}")
        except ValidationError:
            raise HTTPException(400, 'Send no body, or {"session_id": "..."} to renew one.') from None

        seconds = min(SESSION_SECONDS, identity.exp - clock())  # it does not outlive the sign-in
        if seconds <= 0:
            raise unauthorized("The token has expired.")
        session = issuer.issue(
            tenant=identity.tenant,
            user=identity.sub,
            roles=identity.roles,
            service=provider.services[identity.azp],
            session_id=session_id_for(identity, wish.session_id),
            ttl=seconds,
        )
        answer = {"session": session.dumps(), "session_id": session.id, "expires_at": session.expires_at}
        return JSONResponse(answer, headers={"Cache-Control": "no-store"})

    return Starlette(routes=[Route("/sessions", sessions, methods=["POST"])])
