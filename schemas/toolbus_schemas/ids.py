"""Call ids. One holds its call's times, so that any replica can ask after a call it did not send."""

import os
import re

CALL_ID = re.compile(r"[0-9a-f]{38}")
MAX_ID_CHARS = 256  # of a run id, a step, an idempotency key or a tool name
MAX_DEADLINE_SECONDS = 24 * 3600


def new_call_id(sent_at: int, deadline: int) -> str:
    return f"{sent_at:011x}{deadline:011x}{os.urandom(8).hex()}"


def times_of(call_id: str) -> tuple[int, int]:
    """The time of sending and the deadline, in Unix milliseconds."""
    return int(call_id[:11], 16), int(call_id[11:22], 16)
