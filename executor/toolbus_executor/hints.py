"""Hints: telling a developer, unsealed, why their call could not be authenticated."""

import time
from contextlib import suppress

from toolbus_schemas import topics
from toolbus_schemas.bus import Publisher
from toolbus_schemas.envelope import MAX_ENVELOPE_BYTES, unverified_claims
from toolbus_schemas.events import HINT, HINTS, decode_call
from toolbus_schemas.framing import Rejected

_PER_SECOND = 10


class Hints:
    """Anyone can cause one, so they are few, hold a fixed word, and reach only topics that exist."""

    def __init__(self, publisher: Publisher, fleet: str) -> None:
        self._publisher, self._fleet = publisher, fleet
        self._second = self._sent = 0

    def send(self, raw: bytes, cause: str) -> None:
        second = int(time.monotonic())
        if second != self._second:
            self._second, self._sent = second, 0
        if cause not in HINTS or self._sent >= _PER_SECOND:
            return
        self._sent += 1
        with suppress(Rejected, ValueError):
            call = decode_call(raw)
            service = unverified_claims(call["envelope"][:MAX_ENVELOPE_BYTES]).service
            self._publisher.send(
                topics.results(self._fleet, service),
                call["reply_partition"],
                call["call_id"].encode(),
                HINT.encode({"call_id": call["call_id"], "cause": cause}),
                expires=time.time() + 5,
            )
