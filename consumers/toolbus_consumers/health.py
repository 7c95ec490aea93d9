"""What a forwarder shows to probes and to Prometheus."""

import asyncio
import time

from toolbus_schemas.bus import Group
from toolbus_schemas.metrics import Family

_STALL_SECONDS = 60


class Health:
    """The event loop writes it, and the endpoints' threads read it."""

    def __init__(self) -> None:
        self.shipped = self.alerts = 0
        self._lag: int | None = None
        self._stuck, self._heard_at = False, time.monotonic()

    async def follow(self, group: Group) -> None:
        while True:
            self._lag, self._stuck, self._heard_at = group.lag(), group.stuck(), time.monotonic()
            await asyncio.sleep(1)

    def not_live(self) -> list[str]:
        """A sink that is down does not count, since a restart would not help. The lag shows it."""
        if self._lag is not None and time.monotonic() - self._heard_at > _STALL_SECONDS:
            return ["The event loop is blocked."]
        return ["The consumer has stopped, though Kafka is up."] if self._stuck else []

    def not_ready(self) -> list[str]:
        return ["It has not joined its group yet."] if self._lag is None else self.not_live()

    def families(self) -> list[Family]:
        return [
            Family(
                "toolbus.audit.lag", "gauge", "Batches that the sink has not taken.", {(): self._lag or 0}
            ),
            Family("toolbus.audit.shipped", "counter", "Events, seals and alerts.", {(): self.shipped}),
            Family(
                "toolbus.audit.alerts",
                "counter",
                "Signs of tampering or loss, and parked events.",
                {(): self.alerts},
            ),
        ]
