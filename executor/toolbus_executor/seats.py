"""Fairness within one executor: no tenant and no tool can take all its room, or all its threads."""

import asyncio
from collections import deque

from toolbus_schemas.bus import Record
from toolbus_schemas.settings import ExecutorSettings

from .tools import Tool

# Calls that may hold a thread: of one tenant on one tool, of one tenant, on one tool, and in all.
_THREADS_PER_LANE, _THREADS_PER_TENANT, _THREADS_PER_TOOL, _THREADS = 128, 192, 256, 768
_UNIT_BYTES = 8192


def weight_of(record: Record) -> int:
    """How many calls the record counts as."""
    return 1 + len(record.value or b"") // _UNIT_BYTES


class _Gauge:
    __slots__ = ("limit", "used")

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0


class _Lane:
    """One tenant's calls to one tool."""

    __slots__ = ("running", "tenant", "tool", "waiting")

    def __init__(self, tenant: _Gauge, tool: _Gauge, running: list[_Gauge]) -> None:
        self.tenant, self.tool, self.running = tenant, tool, running
        self.waiting: deque[tuple[Seat, asyncio.Future[None]]] = deque()

    def has_room(self) -> bool:
        return all(gauge.used < gauge.limit for gauge in self.running)


class Seat:
    """A call's place. It is given back when the call and all its threads are done with it."""

    __slots__ = ("holders", "lane", "queued", "seats", "weight")

    def __init__(self, seats: Seats, lane: _Lane, weight: int) -> None:
        self.seats, self.lane, self.weight = seats, lane, weight
        self.holders = 1
        self.queued = bool(lane.running)
        lane.tenant.used += weight
        lane.tool.used += weight

    def release(self) -> None:
        self.holders -= 1
        if self.holders:
            return
        lane = self.lane
        lane.tenant.used -= self.weight
        lane.tool.used -= self.weight
        if lane.running:
            self.stand_aside()

    def stand_aside(self) -> None:
        """Give up the turn to run, as while waiting for a lock. A thread that is still running keeps it."""
        if self.lane.running and not self.queued and self.holders <= 1:
            self.queued = True
            for gauge in self.lane.running:
                gauge.used -= 1
            self.seats.start_waiting(self.lane)

    def start(self) -> None:
        self.queued = False
        for gauge in self.lane.running:
            gauge.used += 1


class Seats:
    def __init__(self, settings: ExecutorSettings) -> None:
        self._settings = settings
        self._lanes: dict[tuple[str, str], _Lane] = {}
        self._gauges: dict[tuple[str, str], _Gauge] = {}
        self._queues: dict[_Lane, None] = {}  # lanes with waiting calls, next in turn first

    def take(self, tenant: str, kind: str, tool: Tool, weight: int) -> Seat | None:
        """A seat, unless the tenant or the tool has its share already. If it is `queued`, await `turn`."""
        if tool.builtin:
            # A share of their own, so that a tenant whose share is full can still cancel and be operated.
            tenant = f"{kind}\0{tenant}"
        lane = self._lanes.get((tenant, tool.name)) or self._new_lane(tenant, tool)
        if lane.tenant.used >= lane.tenant.limit or lane.tool.used >= lane.tool.limit:
            return None
        return Seat(self, lane, weight)

    async def turn(self, seat: Seat, seconds: float) -> bool:
        """Whether the call's turn came in time."""
        lane = seat.lane
        if not lane.waiting and lane.has_room():
            seat.start()
            return True
        entry = (seat, asyncio.get_running_loop().create_future())
        lane.waiting.append(entry)
        self._queues.setdefault(lane)
        try:
            await asyncio.wait([entry[1]], timeout=min(seconds, self._settings.queue_seconds))
        finally:
            if seat.queued:
                lane.waiting.remove(entry)
        return not seat.queued

    def start_waiting(self, freed: _Lane) -> None:
        for lane in list(self._queues):
            if all(gauge.used >= gauge.limit for gauge in freed.running):
                return
            if lane.waiting and not lane.has_room():
                continue
            del self._queues[lane]
            if lane.waiting:
                seat, turn = lane.waiting.popleft()
                seat.start()
                turn.set_result(None)
            if lane.waiting:
                self._queues[lane] = None

    def forget_idle(self) -> None:
        """Tenants come and go, so their gauges must too."""
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane.tenant.used}
        busy = {tenant for tenant, _ in self._lanes}
        self._gauges = {key: g for key, g in self._gauges.items() if key[1] in busy or "tenant" not in key[0]}

    def _new_lane(self, tenant: str, tool: Tool) -> _Lane:
        def gauge(kind: str, name: str, limit: int) -> _Gauge:
            return self._gauges.setdefault((kind, name), _Gauge(limit))

        running = [gauge("concurrency", tool.name, tool.concurrency)] if tool.concurrency else []
        if tool.threaded:
            running += [
                _Gauge(_THREADS_PER_LANE),
                gauge("tenant threads", tenant, _THREADS_PER_TENANT),
                gauge("tool threads", tool.name, _THREADS_PER_TOOL),
                gauge("threads", "", _THREADS),
            ]
        lane = self._lanes[tenant, tool.name] = _Lane(
            gauge("tenant", tenant, self._settings.tenant_calls),
            gauge("tool", tool.name, self._settings.tool_calls),
            running,
        )
        return lane
