"""Requests to a cluster's brokers, and what the brokers say about topics."""

import asyncio
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from aiokafka.conn import collect_hosts
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from toolbus_schemas.bus import BusError, Undeliverable, codes
from toolbus_schemas.bus.security import Connector, refuses_credentials
from toolbus_schemas.settings import KafkaSettings

log = logging.getLogger("toolbus.bus")

Address = tuple[str, int]

RETRY_SECONDS = 0.2
EARLIEST, LATEST = -2, -1
# How long one broker may be silent before the next is asked as well.
_HEDGE_SECONDS = 0.5
_FAILOVER_SECONDS = 30
# A lone broker that has stood still is off the list until its next heartbeat.
_FENCED_SECONDS = 5
# A connection that is needed is tried again sooner than this, so an older refusal holds nothing up.
_REFUSAL_SECONDS = 10
_TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")


class Unavailable(BusError):
    """Kafka did not answer, or not yet as it should. Trying again may help."""


class Unreachable(Unavailable):
    """One broker failed a request."""

    def __init__(self, address: Address, cause: str) -> None:
        super().__init__(f"Cannot use Kafka at {address[0]}:{address[1]}: {cause}")
        self.cause = cause


class Lane(NamedTuple):
    """A broker serves a connection's requests one by one, so each kind that waits has its own connection."""

    name: str
    seconds: float
    repeatable: bool = True  # whether a request that may have arrived can be sent again


QUESTIONS = Lane("questions", 5)


class Layout(NamedTuple):
    """A topic as Kafka describes it: each partition's leader, or why the topic cannot be used."""

    leaders: dict[int, Address | None]
    refusal: str | None = None


class Health:
    """Whether any broker answers. One is shared by all that a bus opens, so an outage is logged once."""

    def __init__(self) -> None:
        self.lost = False
        self.back_at = 0.0
        self.failing: dict[Address, float] = {}
        self.refused_until = 0.0
        self.warnings = Warnings()
        self._answered_at = 0.0
        self._causes: set[str] = set()  # that were logged in this outage

    def answered(self) -> None:
        self._answered_at = time.monotonic()
        if self.lost:
            self.lost, self.back_at = False, self._answered_at
            self.failing.clear()
            self._causes.clear()
            log.info("Kafka is back.")

    def failed(self, asked_at: float, errors: Iterable[Unreachable]) -> None:
        # Before the first answer, the error is raised to whoever opens the bus.
        if not 0 < self._answered_at < asked_at:
            return
        for error in errors:
            if error.cause not in self._causes:
                self._causes.add(error.cause)
                state = "still lost" if self.lost else "lost; trying again until it is back"
                log.warning("Kafka is %s. %s", state, error)
                self.lost = True

    def refused(self, error: Unreachable) -> None:
        """Connections that are open may still answer, so this need not be an outage."""
        self.refused_until = time.monotonic() + _REFUSAL_SECONDS
        if self._answered_at and not self.lost:
            self.warnings.say(str(error))

    def broker_failed(self, address: Address, error: Unavailable) -> None:
        """Warn, once, of a broker that the others still name as a leader and that stays out of reach."""
        now = time.monotonic()
        if now - self.failing.setdefault(address, now) > _FAILOVER_SECONDS and not self.lost:
            self.failing[address] = math.inf
            log.warning("One broker stays out of reach; check its advertised listener. %s", error)


class Cluster:
    """Connections of its own to the brokers. Clusters that share a `Connector` share its token too."""

    def __init__(
        self, settings: KafkaSettings, health: Health | None = None, connector: Connector | None = None
    ) -> None:
        self.health = health or Health()
        self.brokers: list[Address] = []
        # When a broker last answered; 0 once any connection has closed since.
        self.answered_at = 0.0
        self._connector = connector or Connector(settings)
        self._bootstrap = [(host, port) for host, port, _ in collect_hosts(settings.bootstrap_servers)]
        self.nearest = self._bootstrap[0]
        self._connections: dict[tuple[Address, Lane], Any] = {}
        self._connecting: defaultdict[tuple[Address, Lane], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._closed = False

    async def send(self, address: Address, request: Any, lane: Lane = QUESTIONS, last: bool = False) -> Any:
        """One request to one broker. Whatever goes wrong is `Unavailable`."""
        connection: Any = self._connections.get((address, lane))
        kept = connection is not None and connection.connected()
        try:
            if not kept:
                connection = await self._connect(address, lane)
            response = await connection.send(request)
        except Exception as error:
            if connection is not None:
                connection.close()
            if kept and lane.repeatable and isinstance(error, KafkaConnectionError) and not last:
                # A broker ends a session that is due to authenticate again only at its next request.
                return await self.send(address, request, lane, last=True)
            failure = Unreachable(address, self._connector.explain(error))
            if refuses_credentials(error):
                self.health.refused(failure)
            if lane is not QUESTIONS:
                self.health.broker_failed(address, failure)
            raise failure from None
        self.answered_at = time.monotonic()
        self.health.failing.pop(address, None)
        return response

    async def ask(self, request: Any) -> Any:
        """The first answer of any broker. Only for requests that change nothing."""
        asked_at = time.monotonic()
        untried = list(dict.fromkeys([self.nearest, *self.brokers, *self._bootstrap]))
        tries: dict[asyncio.Task[Any], Address] = {}
        failures: list[Unreachable] = []
        try:
            while untried or tries:
                if untried:
                    address = untried.pop(0)
                    tries[asyncio.create_task(self.send(address, request))] = address
                patience = _HEDGE_SECONDS if untried else None
                done, _ = await asyncio.wait(tries, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    address = tries.pop(task)
                    try:
                        response = task.result()
                    except Unreachable as failure:
                        failures.append(failure)
                    else:
                        self.nearest = address
                        self.health.answered()
                        return response
        finally:
            await cancel(*tries)
        self.health.failed(asked_at, failures)
        raise Unavailable(str(failures[0]))

    async def wait_out_quota(self, kind: str, milliseconds: int) -> None:
        """The broker mutes the connection for that long, and a new one would get round the quota."""
        self.health.warnings.say(f"Records wait: this Kafka user is over its {kind} or request quota.")
        await asyncio.sleep(milliseconds / 1000)

    async def metadata(self, topics: Iterable[str]) -> Any:
        request = MetadataRequest(list(topics), allow_auto_topic_creation=False)
        give_up = time.monotonic() + _FENCED_SECONDS
        while not (response := await self.ask(request)).brokers:
            if time.monotonic() > give_up:
                raise Unavailable("Kafka answers, but lists no brokers. Check that its controllers are up.")
            await asyncio.sleep(RETRY_SECONDS)
        self.brokers = [(host, port) for _, host, port, *_ in response.brokers]
        return response

    async def layouts(self, topics: Iterable[str]) -> dict[str, Layout]:
        # A name that cannot even be encoded would fail the request for all the others.
        invalid = Layout({}, refusal("", codes.INVALID_TOPIC))
        layouts = dict.fromkeys(topics, invalid)
        response = await self.metadata(filter(_TOPIC_NAME.fullmatch, layouts))
        addresses = {node: (host, port) for node, host, port, *_ in response.brokers}
        return layouts | {
            topic: Layout(
                {number: addresses.get(leader) for _, number, leader, *_ in partitions}, refusal(topic, code)
            )
            for code, topic, _, partitions in response.topics
        }

    async def leaders(self, topic: str) -> dict[int, Address | None]:
        """Each partition's leader. Raises `Undeliverable` if the topic is missing or forbidden."""
        layout = (await self.layouts([topic]))[topic]
        if layout.refusal:
            raise Undeliverable(layout.refusal)
        if not layout.leaders:
            raise Unavailable(f"The topic {topic} has no partitions yet.")
        return layout.leaders

    async def offsets(self, topic: str, leaders: Mapping[int, Address | None], at: int) -> dict[int, int]:
        """Each partition's offset at `EARLIEST`, `LATEST` or a time in ms; -1 if no record is that late."""
        offsets = {}
        for leader in set(leaders.values()):
            if leader is None:
                raise Unavailable(f"A partition of {topic} has no leader. Check that all brokers are up.")
            wanted = [(number, at) for number in leaders if leaders[number] == leader]
            response = await self.send(leader, OffsetRequest(-1, 0, [(topic, wanted)]))
            for number, code, _, offset in response.topics[0][1]:
                if code:
                    raise Unavailable(f"Partition {number} of {topic} is not ready: {codes.name(code)}.")
                offsets[number] = offset
        return offsets

    def disconnect(self, address: Address, lane: Lane) -> None:
        if connection := self._connections.pop((address, lane), None):
            connection.close()

    async def aclose(self) -> None:
        self._closed = True
        closing = [connection.close() for connection in self._connections.values()]
        self._connections.clear()
        if closing:
            await asyncio.wait(closing, timeout=0.5)

    async def _connect(self, address: Address, lane: Lane) -> Any:
        async with self._connecting[address, lane]:
            connection = self._connections.get((address, lane))
            if not self._closed and (connection is None or not connection.connected()):
                connection = await self._connector.connect(*address, lane.seconds, self._on_close)
                self._connections[address, lane] = connection
                self.health.refused_until = 0.0
            if self._closed:
                self.disconnect(address, lane)
                raise BusError("this client is closed.")
            return connection

    def _on_close(self, *_: object) -> None:
        self.answered_at = 0.0


class Worker:
    """A task that runs `step` after each `wake`. Wakes that come during a step lead to one more step."""

    def __init__(self, step: Callable[[], Awaitable[None]]) -> None:
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self.task = asyncio.create_task(self._run(step))

    async def _run(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            try:
                await step()
            except Exception:
                log.exception("The bus met an unexpected error, and tries again.")
                await asyncio.sleep(5)
                self.wake()


class Warnings:
    """Logs each message at most once a minute, and few at all, since a fault repeats with every retry."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._forget_at = 0.0

    def say(self, message: str) -> None:
        if (now := time.monotonic()) >= self._forget_at:
            self._said, self._forget_at = set(), now + 60
        if message not in self._said and len(self._said) < 10:
            self._said.add(message)
            log.warning("%s", message)


def refusal(topic: str, code: int) -> str | None:
    """What to tell the operator, if the code says that the topic cannot be used."""
    match code:
        case codes.UNKNOWN_TOPIC:
            service = topic.partition(".results.")[2]
            option = f" --service {service}" if service else ""
            return f"Kafka has no topic {topic!r}. Make it with `toolbus topics apply{option}`."
        case codes.TOPIC_FORBIDDEN:
            return f"Kafka denies this access to the topic {topic!r}. `toolbus topics print` lists the ACLs."
        case codes.INVALID_TOPIC:
            return "A topic's name may have only letters, digits, '.', '_' and '-', and at most 249 of them."
    return None


async def patiently[T](attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Try until Kafka is ready for it, as after an election. Raises the last cause when time is up."""
    cause = Unavailable(f"Kafka did not finish a request within {seconds:g} seconds.")
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    return await attempt()
                except Unavailable as error:
                    cause = error
                await asyncio.sleep(RETRY_SECONDS)
    except TimeoutError:
        raise cause from None


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def closed_on_error(close: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await close()
        raise
