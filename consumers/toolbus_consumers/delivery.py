"""Getting items into a sink, however long that takes."""

import asyncio
import logging
import random
from collections.abc import Sequence

from toolbus_consumers.findings import Finding, Kind
from toolbus_consumers.formats import Item
from toolbus_consumers.parked import Parked
from toolbus_consumers.sinks import Busy, Receipt, Sink, SinkError, TooLarge, TooSlow
from toolbus_consumers.waiting import Waiting

log = logging.getLogger("toolbus.audit")

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 15.0


class Delivery:
    def __init__(self, sink: Sink, parked: Parked, fleet: str) -> None:
        self._sink, self._parked, self._fleet = sink, parked, fleet
        self._waiting = Waiting("The sink is not taking events, so they wait")

    async def deliver(self, items: Sequence[Item]) -> int:
        """Once each item is accepted or parked, give the number of those parked. Raises `SinkError`."""
        refused = await self._insist(items)
        if not refused:
            return 0
        detail = f"the sink refused it, and it is kept in {self._parked.refused_path.name}"
        alerts = [
            self._sink.format.alert(Finding(Kind.PARKED, f"event {item.id}", detail), self._fleet, item.time)
            for item, _ in refused
        ]
        # No run of refused events shows a fault of the sink, since a caller could have written them all.
        # The alerts hold no one's text. If they fare no better, the fault is not in the events.
        if len(await self._insist(alerts)) == len(alerts) and len(refused) == len(items):
            raise SinkError(f"The sink refuses every event: {refused[0][1]}")
        await asyncio.to_thread(self._parked.refuse, refused)
        log.error("Parked %d event(s) in %s: %s", len(refused), self._parked.refused_path, refused[0][1])
        return len(refused)

    async def _insist(self, items: Sequence[Item]) -> list[tuple[Item, str]]:
        refused: list[tuple[Item, str]] = []
        pause = FIRST_PAUSE_SECONDS
        while items:
            try:
                receipt = await self._sink.send(items)
            except Busy as error:
                if isinstance(error, TooSlow) and len(items) > 1:
                    self._waiting.warn(error)
                    return refused + await self._in_halves(items)
                receipt = Receipt(list(items), busy=str(error))
            except TooLarge:
                if len(items) == 1:
                    return [*refused, (items[0], "larger than the sink takes")]
                return refused + await self._in_halves(items)
            refused += await self._insist(receipt.unconfirmed) + receipt.refused
            if receipt.busy:
                if len(receipt.again) < len(items):
                    pause = FIRST_PAUSE_SECONDS
                self._waiting.warn(receipt.busy)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            items = receipt.again
        return refused

    async def _in_halves(self, items: Sequence[Item]) -> list[tuple[Item, str]]:
        half = len(items) // 2
        return await self._insist(items[:half]) + await self._insist(items[half:])
