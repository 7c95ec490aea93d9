"""Records as version 1 wrote them. They must open in every later version, so these files never change.

The keys beside them are for these records only.
"""

import base64
import hashlib
import io
import json
from importlib.resources import files
from pathlib import Path

import fastavro
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from toolbus import Session
from toolbus_executor.ledger import Seen
from toolbus_schemas import audit, events
from toolbus_schemas.envelope import open_envelope
from toolbus_schemas.ids import session_tag, times_of
from toolbus_schemas.keys import KeyFile

GOLDEN = Path(__file__).parent / "golden"
NOW = 1_800_000_000
CALL_ID = f"{NOW * 1000:011x}{NOW * 1000 + 30_000:011x}{session_tag('meridian-eu', 's1')}0123456789"
BODY = {
    "step": "1",
    "idempotency_key": "0",
    "host_key": False,
    "keep": False,
    "as_read": True,
    "arguments": b'{"accountId":"acct_eu_1"}',
}


def golden(name):
    return (GOLDEN / f"{name}.bin").read_bytes()


@pytest.fixture
def session():
    return Session.loads((GOLDEN / "session.txt").read_text())


def test_call():
    call = events.decode_call(golden("call"))
    keys = KeyFile(GOLDEN / "executor.json", "executor").current()
    claims, key = open_envelope(call["envelope"], keys, "golden", NOW)

    assert (call["call_id"], call["run_id"], call["tool"], call["reply_partition"]) == (
        CALL_ID,
        "r1",
        "lookup_account",
        3,
    )
    assert times_of(CALL_ID) == (NOW * 1000, NOW * 1000 + 30_000)
    assert (claims.tenant, claims.sub, claims.sid, claims.roles) == (
        "meridian-eu",
        "u1",
        "s1",
        ("account:read",),
    )
    assert (claims.exp, claims.ext, claims.max_calls) == (NOW + 900, {"plan": "gold"}, 50)
    assert events.open_call(golden("call"), call, key) == ((False, False, True, "0", "1"), BODY["arguments"])


def test_result(session):
    outcome = events.open_result(session._envelope, session._key, CALL_ID.encode(), golden("result"))

    assert outcome == events.Outcome("OK", "none", value='{"name":"Café"}'.encode())


def test_hint_and_dead_letter():
    assert events.HINT.decode(golden("hint")) == {"call_id": CALL_ID, "cause": "wrong_audience"}
    letter = events.DEAD_LETTER.decode(golden("dead_letter"))
    assert (letter["offset"], letter["reason"], letter["excerpt"]) == (42, "not_avro", b"garbage")


def test_audit_batch():
    batch = audit.AUDIT_BATCH.decode(golden("audit_batch"))
    head, (framed,) = audit.AUDIT_HEAD.decode(batch["head"]), batch["events"]
    key = KeyFile(GOLDEN / "auditor.json", "auditor").current().find("audit", head["key_id"])

    key.jwk.public_key.verify(batch["signature"], batch["head"])
    assert (head["first"], head["last"], head["digests"]) == (0, True, hashlib.sha256(framed).digest()[:16])
    event = audit.AUDIT_EVENT.decode(framed)
    assert (event["tenant"], event["call_id"], event["code"]) == ("meridian-eu", CALL_ID, "OK")
    named = ("issuer", "tenant", "session", "call_id", "code", "effect", "decision", "tool", "args_hash")
    documented = json.dumps([event[name] for name in named], separators=(",", ":")).encode()
    assert audit.event_id(event) == hashlib.sha256(documented).hexdigest()[:32]
    assert audit.event_id(event) == "fc5e516734c135088a387c158df697dc"


def test_the_documented_steps_open_the_records_without_toolbus():
    def read(name, raw):
        schema = json.loads(files("toolbus_schemas").joinpath("avro", f"{name}.avsc").read_text())
        canonical = fastavro.schema.to_parsing_canonical_form(schema)
        assert raw[:10].hex() == "c301" + fastavro.schema.fingerprint(canonical, "CRC-64-AVRO")
        return fastavro.schemaless_reader(io.BytesIO(raw[10:]), schema)

    def opened(name, key, prefix):
        raw = golden(name)
        sealed = read(name, raw)["sealed"]
        return AESGCM(key).decrypt(sealed[:12], sealed[12:], prefix + raw[: -len(sealed)])

    _, key, envelope = (GOLDEN / "session.txt").read_text().strip().split(".", 2)
    key = base64.urlsafe_b64decode(key + "==")

    assert read("call_body", opened("call", key[:32], b"")) == BODY
    assert read("outcome", opened("result", key[32:], envelope.encode()))["code"] == "OK"


def test_a_request_in_the_ledger():
    body = (
        b'["dev","acme","u1","agent","s1","r1","2","c1",1800000000000,"refund","v3","irreversible","h",'
        b'"{}",["order:7"],"k",true,"i",{"summary":"Refund"}]'
    )
    assert Seen("id", {}, body, "", "").request == {
        "issuer": "dev",
        "tenant": "acme",
        "user": "u1",
        "service": "agent",
        "session": "s1",
        "run": "r1",
        "step": "2",
        "call_id": "c1",
        "sent_at": NOW * 1000,
        "tool": "refund",
        "version": "v3",
        "effect": "irreversible",
        "hash": "h",
        "arguments": "{}",
        "resources": ["order:7"],
        "key": "k",
        "host_key": True,
        "idempotency_key": "i",
        "terms": {"summary": "Refund"},
    }
