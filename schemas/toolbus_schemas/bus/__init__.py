"""The bus: what the rest of toolbus may ask of Kafka. `bus.kafka` is the real one."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol

Headers = Sequence[tuple[str, bytes | None]]

# Below the 1 MiB that a topic takes by default, with room for Kafka's own framing.
MAX_RECORD_BYTES = 900_000


class BusError(Exception):
    """Kafka cannot be used as configured. The message names the cause and the remedy."""


class Undeliverable(BusError):
    """Trying again cannot help: no such topic or partition, no permission, or too large."""


class Record(Protocol):
    @property
    def topic(self) -> str: ...
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Headers: ...


class Publisher(Protocol):
    @property
    def refusals(self) -> Mapping[asyncio.Future[bool], str]:
        """Why Kafka refused a whole batch, by the future that `send` gave, for as long as anyone holds it."""

    async def partitions(self, topic: str) -> int:
        """How many partitions the topic has. Raises `Undeliverable` if it is missing or forbidden."""

    def send(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes,
        headers: Headers = (),
        expires: float | None = None,
    ) -> asyncio.Future[bool]:
        """Queue a record. Each partition's records arrive in order, at least once.

        The future is shared by a whole batch, so do not cancel it. It gives True once Kafka has
        acknowledged the batch, however long an outage lasts. It gives False if the batch can never be
        delivered, or if all its records are past `expires` (Unix seconds).
        False does not prove that a record never arrived: an attempt that got no answer may have landed.
        """

    async def reachable(self) -> bool:
        """Whether Kafka answers now. Free after a recent acknowledgment, else one short shared probe."""

    async def close(self) -> None:
        """Deliver what is queued, for a bounded time, and disconnect."""


class Group(Protocol):
    """This process's share of a topic. Records may be finished in any order."""

    async def fetch(self, limit: int) -> Sequence[Record]:
        """Up to `limit` records; none after a short wait. With 0, it only keeps the membership alive."""

    def finish(self, record: Record) -> None:
        """Let this record's offset be committed, which happens in the background."""

    def lag(self) -> int:
        """Records in the assigned partitions that are not finished yet."""

    def stuck(self) -> bool:
        """Whether the consumer has stopped making progress although it is polled."""

    def refused(self) -> bool:
        """Whether Kafka refuses the credentials, on any connection of this bus."""

    async def close(self) -> None:
        """Commit what is finished and leave the group, in bounded time."""


class Tail(Protocol):
    """One partition, from the position it had when it was opened. No consumer group."""

    @property
    def partition(self) -> int: ...

    async def fetch(self, limit: int) -> Sequence[Record]:
        """Up to `limit` records; none after a short wait."""

    async def close(self) -> None: ...


class Bus(Protocol):
    """Opening anything raises `BusError` within seconds if Kafka or the topic cannot be used."""

    async def publisher(self) -> Publisher: ...

    async def group(self, topic: str, name: str) -> Group:
        """Join a consumer group; returns once this member has its assignment."""

    async def tail(self, topic: str) -> Tail:
        """Follow one partition of the topic, chosen at random."""
