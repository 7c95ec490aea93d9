"""Key files: one JWKS for each role, read again when it changes."""

import json
import logging
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from joserfc.errors import JoseError
from joserfc.jwk import OctKey, OKPKey
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

log = logging.getLogger("toolbus")

VERSION = 1
Purpose = Literal["signing", "fleet", "audit", "hash"]
CURVES = {"signing": "Ed25519", "fleet": "X25519", "audit": "Ed25519"}

# What each role's file holds, and whether that is the private half.
ROLES: dict[str, dict[Purpose, bool]] = {
    "issuer": {"signing": True, "fleet": False},
    "executor": {"signing": False, "fleet": True, "audit": True, "hash": True},
    "auditor": {"audit": False},
}


class KeysError(Exception):
    """A key file cannot be used. The message names the file and the remedy."""


@dataclass(frozen=True)
class Key:
    id: str
    purpose: str
    active: bool
    issuer: str
    jwk: Any

    # Ed25519 goes through libsodium, which takes half the time of OpenSSL.
    def sign(self, message: bytes) -> bytes:
        return self._signing.sign(message).signature

    def verifies(self, message: bytes, signature: bytes) -> bool:
        try:
            self._verifying.verify(message, signature)
        except CryptoError:
            return False
        return True

    @cached_property
    def _signing(self) -> SigningKey:
        return SigningKey(self.jwk.private_key.private_bytes_raw())

    @cached_property
    def _verifying(self) -> VerifyKey:
        return VerifyKey(self.jwk.public_key.public_bytes_raw())


class Keys:
    """The keys of one role."""

    def __init__(self, document: Any, role: str) -> None:
        if not isinstance(document, dict) or document.get("toolbus") != VERSION:
            raise ValueError(f"it is not a toolbus key file of version {VERSION}")
        self._keys = {key.id: key for key in map(_parse, document["keys"])}
        for purpose, private in ROLES[role].items():
            if self.active(purpose).jwk.is_private != private:
                raise ValueError(f"the {role} needs the {'private' if private else 'public'} {purpose} key")

    def active(self, purpose: Purpose) -> Key:
        """The key to sign or encrypt with."""
        for key in self._keys.values():
            if key.purpose == purpose and key.active:
                return key
        raise ValueError(f"it has no active {purpose} key")

    def find(self, purpose: Purpose, key_id: object) -> Key | None:
        """The key that some untrusted header names."""
        key = self._keys.get(key_id) if isinstance(key_id, str) else None
        return key if key and key.purpose == purpose else None

    def current(self) -> Keys:
        return self


def _parse(entry: dict[str, Any]) -> Key:
    purpose = entry["purpose"]
    if entry.get("crv") != CURVES.get(purpose):
        raise ValueError(f"a {purpose} key must be {CURVES.get(purpose)}")
    jwk = OctKey.import_key(entry) if purpose == "hash" else OKPKey.import_key(entry)
    return Key(entry["kid"], purpose, entry.get("status") == "active", entry.get("iss", ""), jwk)


class KeyFile:
    """`current()` follows the file within a second, so keys rotate without a restart."""

    def __init__(self, path: Path | str, role: str) -> None:
        self._path, self._role = Path(path), role
        self._raw = b""
        self._read()
        self._checked = time.monotonic()

    def current(self) -> Keys:
        if time.monotonic() - self._checked > 1:
            self._checked = time.monotonic()
            try:
                self._read()
            except KeysError as error:
                log.warning("%s The keys read before stay in use.", error)
        return self._keys

    def _read(self) -> None:
        try:
            raw = self._path.read_bytes()
            if not raw or raw != self._raw:
                self._keys = Keys(json.loads(raw), self._role)
                self._raw = raw
        except (OSError, ValueError, KeyError, TypeError, JoseError) as error:
            cause = f"a key lacks {error}" if isinstance(error, KeyError) else error
            raise KeysError(
                f"Cannot use the key file {self._path}: {cause}. "
                f"Point TOOLBUS_{self._role.upper()}_KEYS at the {self._role}.json from `toolbus keys new`."
            ) from None
