"""Produce and Fetch, the two requests on a call's path, in the shape that aiokafka's connection sends.

Its own classes encode field by field, which took about a tenth of a lone call's time in Python.
The tests hold these bytes to theirs.
"""

from collections.abc import Mapping, Sequence
from io import BytesIO
from struct import Struct
from typing import ClassVar, NamedTuple, Self

from toolbus_schemas.bus import BusError

_SHORT, _INT, _TWO_INTS = Struct(">h"), Struct(">i"), Struct(">ii")
_HEADER = Struct(">hhi")
_NONE, _ALL_REPLICAS = -1, -1


def _string(text: str) -> bytes:
    raw = text.encode()
    return _SHORT.pack(len(raw)) + raw


class _Header(NamedTuple):
    correlation_id: int
    raw: bytes = b""

    def encode(self) -> bytes:
        return self.raw


class _Request:
    KEY: ClassVar[int]
    VERSION: ClassVar[int]
    _parts: list[bytes]

    def prepare(self, versions: Mapping[int, tuple[int, int]]) -> Self:
        lowest, highest = versions.get(self.KEY, (0, 0))
        if not lowest <= self.VERSION <= highest:
            name = f"{type(self).__name__} version {self.VERSION}"
            raise BusError(f"it does not offer {name}, as Kafka does from 2.3 on.")
        return self

    def build_request_header(self, correlation_id: int, client_id: str) -> _Header:
        return _Header(
            correlation_id, _HEADER.pack(self.KEY, self.VERSION, correlation_id) + _string(client_id)
        )

    def parse_response_header(self, response: BytesIO) -> _Header:
        return _Header(*_INT.unpack(response.read(4)))

    def encode(self) -> bytes:
        return b"".join(self._parts)


class Produced(dict[tuple[str, int], int]):
    """The code for each topic and partition."""

    __slots__ = ("throttle_ms",)
    throttle_ms: int
    _PARTITION = Struct(">ih24x")

    @classmethod
    def decode(cls, response: BytesIO) -> Self:
        codes, read = cls(), response.read
        for _ in range(*_INT.unpack(read(4))):
            topic = read(*_SHORT.unpack(read(2))).decode()
            (count,) = _INT.unpack(read(4))
            for partition, code in cls._PARTITION.iter_unpack(read(count * cls._PARTITION.size)):
                codes[topic, partition] = code
        (codes.throttle_ms,) = _INT.unpack(read(4))
        return codes


class Produce(_Request):
    """A batch for each of some partitions, acknowledged by all replicas in sync."""

    KEY, VERSION, RESPONSE_TYPE = 0, 7, Produced
    _START = Struct(">hhii")

    def __init__(self, topics: Mapping[str, Sequence[tuple[int, bytes]]], timeout_ms: int) -> None:
        parts = self._parts = [self._START.pack(_NONE, _ALL_REPLICAS, timeout_ms, len(topics))]
        for topic, batches in topics.items():
            parts += _string(topic), _INT.pack(len(batches))
            for partition, batch in batches:
                parts += _TWO_INTS.pack(partition, len(batch)), batch


_FETCHED = Struct(">ih4xi")
_FETCHED_PARTITION = Struct(">ihq16xi")
_RECORDS = Struct(">4xi")
_ABORTED_BYTES = 16


class Fetched(NamedTuple):
    code: int
    # Each one's number, code, end and batches. A client that is over its quota gets none.
    partitions: list[tuple[int, int, int, bytes]]
    throttle_ms: int

    @classmethod
    def decode(cls, response: BytesIO) -> Self:
        read, partitions = response.read, []
        throttle_ms, code, topics = _FETCHED.unpack(read(_FETCHED.size))
        for _ in range(topics):
            read(*_SHORT.unpack(read(2)))
            for _ in range(*_INT.unpack(read(4))):
                number, own_code, end, aborted = _FETCHED_PARTITION.unpack(read(_FETCHED_PARTITION.size))
                if aborted > 0:
                    read(aborted * _ABORTED_BYTES)
                (size,) = _RECORDS.unpack(read(_RECORDS.size))
                partitions.append((number, own_code, end, read(size) if size > 0 else b""))
        return cls(code, partitions, throttle_ms)


class Fetch(_Request):
    """From an offset in each of some partitions of one topic. The broker waits for the first byte."""

    KEY, VERSION, RESPONSE_TYPE = 1, 11, Fetched
    _START = Struct(">iiiibiii")
    _PARTITION = Struct(">iiqqi")
    _END = _INT.pack(0) + _string("")  # no topic to forget, and no rack

    def __init__(
        self, topic: str, offsets: Sequence[tuple[int, int]], wait_ms: int, most: int, most_each: int
    ) -> None:
        # As a consumer, of uncommitted records too, and outside any fetch session.
        start = self._START.pack(_NONE, wait_ms, 1, most, 0, 0, _NONE, 1)
        pack = self._PARTITION.pack
        wanted = [pack(number, _NONE, offset, _NONE, most_each) for number, offset in offsets]
        self._parts = [start, _string(topic), _INT.pack(len(wanted)), *wanted, self._END]
