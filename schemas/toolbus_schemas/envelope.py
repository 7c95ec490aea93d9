"""The envelope: an Ed25519 JWT that says who is calling, and carries a session key for the fleet."""

import base64
import struct
from typing import Annotated, Literal

import orjson
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash
from joserfc import jwe, jws
from pydantic import BaseModel, ConfigDict, Field, JsonValue

from .framing import Rejected
from .ids import MAX_ID_CHARS
from .keys import Keys
from .sealing import SESSION_KEY_BYTES
from .topics import NAME

TYPE = "toolbus-session+jwt"
MAX_ENVELOPE_BYTES = 32 * 1024
ALL_TENANTS = "*"  # the tenant of an operator who acts on the whole fleet
_SIGNING = jws.JWSRegistry(algorithms=["Ed25519"])
_WRAPPING = jwe.JWERegistry(algorithms=["ECDH-ES", "A256GCM"])
_KDF_INFO = struct.pack(">I7sIII", 7, b"A256GCM", 0, 0, 256)
_LEEWAY_SECONDS = 60

Kind = Literal["agent", "approver", "operator"]
_Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARS)]
_Count = Annotated[int, Field(ge=0, le=10**9)]


class Claims(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, hide_input_in_errors=True)

    iss: _Id
    aud: str
    iat: int
    exp: int
    sid: _Id
    tenant: _Id
    sub: _Id
    roles: tuple[_Id, ...]
    service: Annotated[str, Field(pattern=f"^(?:{NAME.pattern})$")]
    kind: Kind
    ext: dict[str, JsonValue] | None = None
    tools: frozenset[_Id] | None = None
    max_rounds: _Count | None = None
    max_calls: _Count | None = None
    max_session_calls: _Count | None = None
    untrusted: bool = False


def sign_envelope(claims: Claims, session_key: bytes, keys: Keys) -> bytes:
    signing, fleet = keys.active("signing"), keys.active("fleet")
    wrapped = jwe.encrypt_compact(
        {"alg": "ECDH-ES", "enc": "A256GCM", "kid": fleet.id},
        orjson.dumps({"kty": "oct", "k": encode_base64(session_key)}),
        fleet.jwk,
        registry=_WRAPPING,
    )
    payload = claims.model_dump(mode="json", exclude_defaults=True) | {"cnf": {"jwe": wrapped}}
    header = {"alg": "Ed25519", "typ": TYPE, "kid": signing.id}
    envelope = jws.serialize_compact(header, orjson.dumps(payload), signing.jwk, registry=_SIGNING).encode()
    if len(envelope) > MAX_ENVELOPE_BYTES:
        raise ValueError(f"The envelope is over {MAX_ENVELOPE_BYTES} bytes. Give fewer claims or tools.")
    return envelope


def open_envelope(envelope: bytes, keys: Keys, fleet: str, now: float) -> tuple[Claims, bytes]:
    """The verified claims and the session key. Expiry is the caller's to check, at each admission."""
    if len(envelope) > MAX_ENVELOPE_BYTES:
        raise Rejected("bad_envelope")
    try:
        return _open(envelope, keys, fleet, now)
    except Rejected:
        raise
    except Exception as error:  # hostile JSON can fail in any way
        raise Rejected("bad_envelope") from error


def _open(envelope: bytes, keys: Keys, fleet: str, now: float) -> tuple[Claims, bytes]:
    head, payload, signature = map(decode_base64, envelope.decode().split("."))
    header = orjson.loads(head)
    if header["alg"] not in ("Ed25519", "EdDSA"):  # two names for one algorithm (RFC 9864)
        raise Rejected("wrong_algorithm")
    if header.get("typ") != TYPE or "crit" in header:
        raise Rejected("bad_envelope")
    signing = keys.find("signing", header.get("kid"))
    if signing is None:
        raise Rejected("unknown_signing_key")
    if not signing.verifies(envelope.rpartition(b".")[0], signature):
        raise Rejected("bad_signature")

    claims = Claims.model_validate_json(payload)
    if claims.iss != signing.issuer:
        raise Rejected("wrong_issuer")
    if claims.aud != fleet:
        raise Rejected("wrong_audience")
    if claims.iat > now + _LEEWAY_SECONDS:
        raise Rejected("not_yet_valid")

    session_key = decode_base64(orjson.loads(_unwrap(orjson.loads(payload)["cnf"]["jwe"], keys))["k"])
    if len(session_key) != SESSION_KEY_BYTES:
        raise Rejected("bad_envelope")
    return claims, session_key


def _unwrap(token: str, keys: Keys) -> bytes:
    """Open the one kind of JWE that an issuer signs (RFC 7518, 4.6), in half the time of a general reader."""
    protected, _, nonce, ciphertext, tag = token.split(".")
    header = orjson.loads(decode_base64(protected))
    key = keys.find("fleet", header.get("kid"))
    if key is None:
        raise Rejected("unknown_fleet_key")
    shared = key.jwk.private_key.exchange(
        X25519PublicKey.from_public_bytes(decode_base64(header["epk"]["x"]))
    )
    cipher = AESGCM(ConcatKDFHash(SHA256(), 32, _KDF_INFO).derive(shared))
    return cipher.decrypt(
        decode_base64(nonce), decode_base64(ciphertext) + decode_base64(tag), protected.encode()
    )


def unverified_claims(envelope: bytes) -> Claims:
    """What an envelope says, unchecked: for its own holder, and for addressing a hint. Raises ValueError."""
    _, payload, _ = envelope.decode().split(".")
    return Claims.model_validate_json(decode_base64(payload))


def encode_base64(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


def decode_base64(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")
