"""Records that are joined from cached parts are those that a plain Avro writer makes."""

from dataclasses import asdict
from hashlib import sha256
from io import BytesIO

import pytest
from fastavro import schemaless_writer

from toolbus_schemas import audit, events, keygen
from toolbus_schemas.framing import Rejected, long
from toolbus_schemas.keys import Keys

# On both sides of each size at which a length takes one more byte.
SIZES = [size for edge in (2**6, 2**13, 2**20) for size in range(edge - 3, edge + 4)] + [0, 1]


@pytest.mark.parametrize("size", SIZES)
def test_an_outcome_of_any_size(size):
    outcome = events.Outcome("TIMEOUT", "unknown", "deny", "why", "é", "repeat", True, 70, "id", "boss")
    outcome.value = b"\x80" * size
    raw = outcome.encode()

    assert raw == events.OUTCOME.encode(asdict(outcome))
    assert events.Outcome.decode(raw) == outcome
    for damaged in (raw[:-1], raw + b"\0"):
        with pytest.raises(Rejected):
            events.Outcome.decode(damaged)


def test_bodies_that_alternate_keep_their_own_fields():
    bodies = [
        ((n % 2 == 0, n % 3 == 0, n % 4 == 0, "k" * (n % 5), "s" * (n % 7)), b"x" * n) for n in range(40)
    ]
    for body in bodies + bodies[::-1]:
        raw = events.encode_body(*body)
        assert tuple(events.CALL_BODY.decode(raw).values()) == (*body[0], body[1])
        assert events.CALL_BODY.split(raw) == body


@pytest.mark.parametrize("resources", [[], ["order:1"], ["é" * 70, ""] * 40])
def test_an_audit_event(resources):
    others = {"time": 2**41, "sent_at": 0, "duration_us": 12_345, "replayed": True, "resources": resources}
    event = {name: f"{name}é" * len(name) for name in audit.AuditEvent.__annotations__} | others
    raw = audit.AUDIT_EVENT.encode(event | {"trace_id": "a" * 32})
    fields = tuple(audit.AUDIT_EVENT.decode(raw).values())

    assert audit.join_event(fields[:15], *fields[15:17], fields[17:24], *fields[24:]) == raw


@pytest.mark.parametrize("value", [0, 1, -1, 63, 64, -64, -65, 8191, 8192, 2**41, 2**63 - 1, -(2**63)])
def test_a_long(value):
    written = BytesIO()
    schemaless_writer(written, "long", value)

    assert long(value) == written.getvalue()


@pytest.mark.parametrize("count", [0, 1, 200])
def test_a_signed_batch(count):
    key, chain = Keys(keygen.generate("test")["executor"], "executor").active("audit"), audit.Chain("fleet")
    framed = [b"x" * size for size in range(count)]
    previous = b""
    for first, last in ((0, False), (count, True)):
        fields = {"fleet": "fleet", "chain": chain.id, "first": first, "previous": previous, "time": 2500}
        digests = b"".join(map(audit.digest, framed))
        head = audit.AUDIT_HEAD.encode(fields | {"last": last, "key_id": key.id, "digests": digests})
        batch = {"head": head, "signature": key.sign(head), "events": framed}

        assert chain.sign(framed, key, 2.5, last) == audit.AUDIT_BATCH.encode(batch)
        previous = sha256(head).digest()


@pytest.mark.parametrize("text", ["r", "é" * 64, "\N{GRINNING FACE}" * 20])
def test_a_call(text):
    call_id = b"0" * events.CALL_ID_CHARS
    raw = events.encode_call(b"e" * 9000, bytes(64), call_id, text, text, 70, b"body")
    call = events.CALL.decode(raw)

    assert events.CALL.encode(call) == raw
    assert [*call.values()][:5] == [b"e" * 9000, text, text, 70, call_id.decode()]
