"""Sealed records: the last field is AES-GCM ciphertext, bound to the envelope and to every clear field."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .framing import Rejected, number

SESSION_KEY_BYTES = 64  # the first half seals calls, the second results
_NONCE, _TAG = 12, 16


def seal(clear: bytes, body: bytes, key: bytes, context: bytes = b"") -> bytes:
    """The whole record. `clear` is its frame and every field but the last."""
    head, nonce = clear + number(_NONCE + len(body) + _TAG), os.urandom(_NONCE)
    return b"".join((head, nonce, AESGCM(key).encrypt(nonce, body, context + head)))


def unseal(raw: bytes, sealed: bytes, key: bytes, context: bytes = b"") -> bytes:
    """`raw` is the whole record, and `sealed` its last field."""
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE], sealed[_NONCE:], context + raw[: -len(sealed)])
    except InvalidTag, ValueError:
        raise Rejected("bad_seal") from None
