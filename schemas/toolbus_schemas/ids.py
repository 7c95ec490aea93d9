"""Call ids. One holds its call's times, so that any replica can ask after a call it did not send."""

import os
import re
from hashlib import sha256

CALL_ID_CHARS = 38
CALL_ID = re.compile(f"[0-9a-f]{{{CALL_ID_CHARS}}}")
MAX_ID_CHARS = 256  # of a run id, a step, an idempotency key or a tool name
MAX_DEADLINE_SECONDS = 24 * 3600


def check_id(what: str, value: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_CHARS:
        raise ValueError(f"{what} must be a string of 1 to {MAX_ID_CHARS} characters.")
    return value


def session_tag(tenant: str, session_id: str) -> str:
    return sha256(f"{tenant}\n{session_id}".encode()).hexdigest()[:6]


def new_call_id(sent_at: int, deadline: int, tag: str = "000000") -> str:
    return f"{(sent_at << 44 | deadline).to_bytes(11).hex()}{tag}{os.urandom(5).hex()}"


def tag_of(call_id: str) -> str:
    return call_id[22:28]


def times_of(call_id: str) -> tuple[int, int]:
    """The time of sending and the deadline, in Unix milliseconds."""
    return int(call_id[:11], 16), int(call_id[11:22], 16)
