"""A clock that tests can move, and a ledger store that follows it."""

import time
from datetime import timedelta
from typing import Any

from toolbus_executor.ledger.store import SCRIPT, Store


class Clock:
    """Real time, plus what `advance` has added. Handlers' own timeouts and sleeps stay real."""

    def __init__(self) -> None:
        self.ahead = 0.0

    def __call__(self) -> float:
        return time.time() + self.ahead

    def advance(self, seconds: float | timedelta) -> None:
        """Move on envelopes, deadlines, approvals, rates, caches and all that the ledger remembers."""
        amount = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if amount < 0:
            raise ValueError("The clock moves forward only.")
        self.ahead += amount


class ClockedStore(Store):
    """Runs the ledger's own script. Only the source of its time differs."""

    def __init__(self, redis: Any, clock: Clock) -> None:
        super().__init__(redis, SCRIPT.replace("call('TIME')", "{ ARGV[#ARGV - 1], ARGV[#ARGV] }"))
        self._clock, self._ahead = clock, 0.0

    async def run(self, prefix: str, arguments: list[bytes], starts_write: bool) -> Any:
        moved_ms, self._ahead = round((self._clock.ahead - self._ahead) * 1000), self._clock.ahead
        for key in await self.redis.keys(f"{prefix}*") if moved_ms else ():
            if (left := await self.redis.pttl(key)) >= 0:
                await self.redis.pexpire(key, left - moved_ms)
        now = [b"%d" % part for part in divmod(int(self._clock() * 1e6), 10**6)]
        return await super().run(prefix, arguments + now, starts_write)
