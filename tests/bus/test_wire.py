"""The packed requests, with aiokafka's own classes as the reference."""

from io import BytesIO

import pytest
from aiokafka.protocol.fetch import FetchRequest, FetchResponse_v11
from aiokafka.protocol.produce import ProduceRequest, ProduceResponse_v7

from toolbus_schemas.bus import BusError
from toolbus_schemas.bus.wire import Fetch, Fetched, Produce, Produced

VERSIONS = {0: (3, 7), 1: (4, 11)}


def sent(request):
    prepared = request.prepare(VERSIONS)
    header = prepared.build_request_header(correlation_id=2**31 - 1, client_id="toolbus")
    return header.encode() + prepared.encode()


def test_a_produce_request_has_the_same_bytes():
    topics = {"f.audit": [(3, b"one")], "f.results.s": [(0, b""), (15, b"x" * 70_000)]}
    assert sent(Produce(topics, 8000)) == sent(ProduceRequest(None, -1, 8000, list(topics.items())))


def test_a_fetch_request_has_the_same_bytes():
    theirs = FetchRequest(500, 1, 2000, 0, [("f.calls", [(11, 2**63 - 1, 300), (0, 0, 300)])])
    assert sent(Fetch("f.calls", [(11, 2**63 - 1), (0, 0)], 500, 2000, 300)) == sent(theirs)


def test_a_produce_response_gives_each_partition_its_code():
    response = ProduceResponse_v7(
        [("a", [(1, 0, 7, -1, 0), (2, 6, -1, -1, -1)]), ("b", [(1, -1, 0, 0, 0)])], 9
    )
    produced = Produced.decode(BytesIO(response.encode()))
    assert (produced, produced.throttle_ms) == ({("a", 1): 0, ("a", 2): 6, ("b", 1): -1}, 9)


def test_a_fetch_response_is_read_past_aborted_transactions_and_missing_records():
    partitions = [
        (0, 0, 2**40, 5, 0, [(1, 2), (3, 4)], -1, b"first"),
        (1, 1, -1, -1, -1, None, -1, None),
        (2, 0, 9, 9, 0, [], -1, b""),
        (3, 0, 4, 4, 0, None, -1, b"last"),
    ]
    response = FetchResponse_v11(0, 0, 0, [("f.calls", partitions)])
    assert Fetched.decode(BytesIO(response.encode())) == (
        0,
        [(0, 0, 2**40, b"first"), (1, 1, -1, b""), (2, 0, 9, b""), (3, 0, 4, b"last")],
        0,
    )


def test_a_fetch_response_may_have_no_topic():
    assert Fetched.decode(BytesIO(FetchResponse_v11(250, 70, 0, []).encode())) == (70, [], 250)


def test_a_broker_that_is_too_old_is_named_as_the_cause():
    with pytest.raises(BusError, match=r"Fetch version 11, as Kafka does from 2\.3 on"):
        Fetch("f.calls", [], 0, 1, 1).prepare({1: (0, 10)})
