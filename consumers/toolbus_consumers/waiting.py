"""Saying why events wait, without a line for each try."""

import logging
import time

log = logging.getLogger("toolbus.audit")

_WARNING_SECONDS = 10


class Waiting:
    def __init__(self, message: str) -> None:
        self._message, self._warn_at = message, 0.0

    def warn(self, cause: object) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARNING_SECONDS
            log.warning("%s: %s", self._message, cause)
