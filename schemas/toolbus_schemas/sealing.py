"""Sealed records: the last field is AES-GCM ciphertext, bound to the envelope and to every clear field."""

import os
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .framing import Format, Rejected

SESSION_KEY_BYTES = 64  # the first half seals calls, the second results
_NONCE, _TAG = 12, 16


def seal(format: Format, clear: dict[str, Any], body: bytes, key: bytes, context: bytes = b"") -> bytes:
    # Encoding a blank of the right length gives the bytes that precede the ciphertext, to bind it to.
    size = _NONCE + len(body) + _TAG
    clear["sealed"] = bytes(size)
    head = format.encode(clear)[:-size]
    nonce = os.urandom(_NONCE)
    return b"".join((head, nonce, AESGCM(key).encrypt(nonce, body, context + head)))


def unseal(raw: bytes, sealed: bytes, key: bytes, context: bytes = b"") -> bytes:
    """`raw` is the whole record, and `sealed` its last field."""
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE], sealed[_NONCE:], context + raw[: -len(sealed)])
    except (InvalidTag, ValueError):
        raise Rejected("bad_seal") from None
