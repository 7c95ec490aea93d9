"""Records that are not what they claim, on real Kafka."""

import asyncio
import json
import random
import time

import pytest
from joserfc import jws
from joserfc.jwk import OctKey

from tests.executor.shop import Shop
from tests.executor.wire import call_record, publish
from tests.fleet import until
from toolbus import Issuer, Session, keyfiles
from toolbus_schemas import events, keygen, topics
from toolbus_schemas.bus.admin import describe_group
from toolbus_schemas.envelope import TYPE, decode_base64, encode_base64
from toolbus_schemas.keys import Keys


def issue(documents, fleet, **options):
    issuer = Issuer(keys=Keys(documents["issuer"], "issuer"), fleet=fleet, **options)
    return issuer.issue(tenant="acme", user="u1", roles=[], service="agent")


def hostile_records(fleet):
    """(the reason it is rejected for, the record)"""
    session = fleet.session()
    header, payload, signature = session._envelope.decode().split(".")
    claims, kid = json.loads(decode_base64(payload)), json.loads(decode_base64(header))["kid"]
    genuine = call_record(session, "pay")[1]

    def under(envelope):
        text = envelope if isinstance(envelope, str) else ".".join(envelope)
        return call_record(Session(text.encode(), session._key, session._claims), "pay")[1]

    def part(fields):
        return encode_base64(json.dumps(fields).encode())

    def with_field(**changed):
        return events.CALL.encode(events.CALL.decode(genuine) | changed)

    def issued(documents, name=fleet.name, **options):
        return call_record(issue(documents, name, **options), "pay")[1]

    ours, strangers = keyfiles.read(fleet.folder / "keys"), keygen.generate("tests")
    renamed, other_fleet_key, stolen_id = (json.loads(json.dumps(keys)) for keys in (ours, ours, strangers))
    renamed["issuer"]["keys"][0]["iss"] = "someone else"
    other_fleet_key["issuer"]["keys"][1] = strangers["issuer"]["keys"][1]
    stolen_id["issuer"]["keys"][0]["kid"] = kid
    hmac = {"alg": "HS256", "typ": TYPE, "kid": kid}
    return [
        ("not_avro", b"garbage \xff" * 500),
        ("not_avro", b""),
        ("unknown_fingerprint", genuine[:2] + b"12345678" + genuine[10:]),
        ("malformed", genuine[:200]),
        ("malformed", genuine + b"trailing"),
        ("malformed", with_field(call_id="\n")),
        ("bad_envelope", under("not a token")),
        ("bad_envelope", under((part({"alg": "Ed25519", "typ": "JWT", "kid": kid}), payload, signature))),
        ("bad_signature", under((header, part(claims | {"tenant": "victim"}), signature))),
        ("bad_signature", issued(stolen_id)),
        ("wrong_algorithm", under((part(hmac | {"alg": "none"}), payload, ""))),
        ("wrong_algorithm", under(jws.serialize_compact(hmac, json.dumps(claims), OctKey.generate_key(256)))),
        ("unknown_signing_key", issued(strangers)),
        ("wrong_issuer", issued(renamed)),
        ("wrong_audience", issued(ours, "another-fleet")),
        ("not_yet_valid", issued(ours, clock=lambda: time.time() + 3600)),
        ("unknown_fleet_key", issued(other_fleet_key)),
        # A genuine envelope on another body, and each clear field changed under a genuine body.
        ("bad_seal", with_field(envelope=fleet.session(tenant="victim")._envelope)),
        ("bad_seal", call_record(Session(session._envelope, bytes(64), session._claims), "pay")[1]),
        ("bad_seal", with_field(tool="look")),
        ("bad_seal", with_field(run_id="other")),
        ("bad_seal", with_field(call_id="0" * 38)),
        ("bad_seal", with_field(reply_partition=1)),
        ("bad_seal", with_field(sealed=b"")),
    ]


async def committed_everything(fleet):
    state = await describe_group(
        fleet.settings(), topics.calls(fleet.name), topics.executor_group(fleet.name)
    )
    return state.lag == 0


async def test_hostile_records_run_nothing_and_are_audited_and_dead_lettered(fleet):
    shop = Shop().add("pay", "write").add("look", "read")
    await fleet.worker(shop.tools)
    reasons, records = zip(*hostile_records(fleet), strict=True)
    call_id, genuine = call_record(fleet.session(), "look")

    await publish(fleet, *records, genuine)

    await until(lambda: committed_everything(fleet))
    assert shop.ran == [("look", 0)]
    assert await fleet.audit(call_id=call_id, code="OK")
    rejected = await fleet.audit(code="UNAUTHENTICATED")
    assert [event["reason"] for event in rejected] == list(reasons)
    assert {(event["tenant"], event["user"], event["tool"]) for event in rejected} == {("", "", "")}
    letters = await fleet.dead()
    assert [(letter["offset"], letter["reason"]) for letter in letters] == list(enumerate(reasons))
    assert [letter["excerpt"] for letter in letters] == [record[:96] for record in records]


async def test_no_damage_to_a_genuine_record_gets_it_past_the_gate(harness):
    shop = Shop().add("pay", "write")
    h = await harness(shop.tools)
    rng, genuine = random.Random(7), call_record(h.session(), "pay")[1]
    topic = topics.calls(h.session()._claims.aud)
    for position in range(len(genuine)):
        damaged = bytearray(genuine)
        damaged[position] ^= 1 << rng.randrange(8)
        h.bus.send(topic, 0, None, bytes(damaged))

    await until(lambda: len(h.audit) == len(genuine))
    assert {event["code"] for event in h.audit} == {"UNAUTHENTICATED"}
    assert shop.ran == []


async def test_an_expired_envelope_gets_a_sealed_answer_although_it_is_cached(harness):
    h = await harness(Shop().add("look", "read").tools)
    run = h.run(ttl=60)
    assert (await run.call("look")).ok
    h.clock.advance(62)

    assert (await run.call("look")).reason == "session_expired"
    assert (h.audit[-1]["code"], h.audit[-1]["tenant"]) == ("UNAUTHENTICATED", "acme")


async def test_a_wrong_key_reaches_the_developer_as_a_hint_that_is_no_outcome(fleet, caplog):
    await fleet.worker(Shop().add("look", "read").tools)
    client = await fleet.client()
    await client.run(fleet.session()).tools("openai")

    call = asyncio.create_task(
        client.run(issue(keygen.generate("tests"), fleet.name)).call("look", timeout=600)
    )

    await until(lambda: "do not know the key that signed this session" in caplog.text)
    assert not call.done()
    await client.__aexit__()
    assert "key that signed" in (await call).text


async def test_arguments_and_results_cannot_be_read_or_forged_on_the_topics(fleet):
    shop = Shop()
    await fleet.worker(shop.add("quick", "read", "the-result").add("slow", "read", shop.held).tools)
    run = (await fleet.client()).run(fleet.session())
    quick = await run.call("quick", {"n": 987654321})
    slow = asyncio.create_task(run.call("slow"))
    await shop.started(2)
    calls = await fleet.records(topics.calls(fleet.name))
    results = await fleet.records(topics.results(fleet.name, "agent"))
    audit = await fleet.records(topics.audit(fleet.name))
    for record in (*calls, *results, *audit):
        assert b"987654321" not in record.value
        assert b"the-result" not in record.value

    waiting = events.CALL.decode(calls[-1].value)
    (answer,) = (record.value for record in results if record.key.decode() == quick.call_id)
    relabelled = events.RESULT.encode(events.RESULT.decode(answer) | {"call_id": waiting["call_id"]})
    reflected = events.RESULT.encode({"call_id": waiting["call_id"], "sealed": waiting["sealed"]})
    where = {"partition": waiting["reply_partition"], "key": waiting["call_id"].encode()}
    await publish(
        fleet, answer, relabelled, reflected, b"junk", topic=topics.results(fleet.name, "agent"), **where
    )
    shop.go.set()

    assert (await slow).value == "released"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"idempotency_key": ""}, "IDEMPOTENCY_KEY_REQUIRED"),
        ({"call_id": "f" * 38}, "PRECONDITION_FAILED"),
        ({"call_id": "0" * 11 + "f" * 27}, "OUTCOME_UNKNOWN"),
    ],
)
async def test_a_genuine_write_with_a_bad_body_does_not_run(harness, body, code):
    shop = Shop().add("pay", "write")
    h = await harness(shop.tools)
    session = h.session()
    h.bus.send(topics.calls(session._claims.aud), 0, None, call_record(session, "pay", **body)[1])

    (event,) = await until(lambda: h.audit)
    assert event["code"] == code
    assert shop.ran == []


async def test_a_call_id_cannot_be_reused_for_another_call_or_taken_by_another_session(harness):
    shop = Shop().add("look", "read")
    h = await harness(shop.tools)
    mine, theirs = h.session(), h.session(tenant="other")
    call_id, _ = call_record(mine, "look")
    for count, (session, n) in enumerate([(theirs, b"1"), (mine, b"2"), (mine, b"3")], 1):
        record = call_record(session, "look", b'{"n":%b}' % n, call_id=call_id)[1]
        h.bus.send(topics.calls(mine._claims.aud), 0, None, record)
        await until(lambda count=count: len(h.audit) == count)

    assert [event["code"] for event in h.audit] == ["OK", "OK", "IDEMPOTENCY_CONFLICT"]
