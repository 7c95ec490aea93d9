import json
import re

import pytest
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from tests.audit.logs import HOSTILE, Log, event
from toolbus_consumers import cef, ocsf
from toolbus_consumers.findings import Finding, Kind
from toolbus_consumers.formats import Cef, Ocsf
from toolbus_consumers.sinks.syslog import MAX_MESSAGE_BYTES
from toolbus_schemas.text import visible

log = Log()
TEXTS = [name for name, value in event().items() if isinstance(value, str)]
EVENTS = [
    event(),
    event(tool_effect="write", effect="applied", resources=["order:1"], approver="boss", args='{"n":1}'),
    event(tool_effect="irreversible", decision="hold", code="APPROVAL_REQUIRED"),
    event(tool_effect="external", code="OUTCOME_UNKNOWN", effect="unknown"),
    event(decision="undelivered"),
    event(**dict.fromkeys(TEXTS, "") | {"decision": "deny", "code": "UNAUTHENTICATED", "sent_at": 0}),
    event(**dict.fromkeys(TEXTS, HOSTILE * 200), resources=[HOSTILE * 20] * 50),
]


def everywhere(text):
    return event(**dict.fromkeys(TEXTS, text), resources=[text] * 20)


def rendered(form, *events):
    seal, proven, _ = log.checked(*events)
    return form.batch(seal, proven)


def test_every_line_fits_the_published_ocsf_schema():
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
    validators = {
        6003: schemas.get_class_schema("api_activity", profiles=["security_control", "trace"]),
        2004: schemas.get_class_schema("detection_finding"),
        0: schemas.get_class_schema("base_event"),
    }
    findings = [Finding(Kind.REMOVED, "t:0:1", "gone", "abc", 1, 2), Finding(Kind.FORGED, "t:0:2", "bad")]
    items = rendered(Ocsf(proof=True), *EVENTS) + rendered(Ocsf(), *EVENTS)
    items += [Ocsf().alert(finding, "f", EVENTS[0]["time"]) for finding in findings]
    documents = [json.loads(item.body) for item in items]
    assert {document["class_uid"] for document in documents} == set(validators)
    for document in documents:
        Draft202012Validator(validators[document["class_uid"]]).validate(document)
        # The schema checks neither of these.
        assert document["type_uid"] == document["class_uid"] * 100 + document["activity_id"]
        assert document["time"] > 10**12


def test_ocsf_says_who_did_what_and_who_approved():
    document = json.loads(rendered(Ocsf(), EVENTS[1])[0].body)
    assert (document["metadata"]["tenant_uid"], document["actor"]["user"]["uid"]) == ("meridian-eu", "u1")
    assert (document["api"]["operation"], document["unmapped"]["approver"]) == ("lookup_account", "boss")
    assert document["resources"] == [{"uid": "order:1"}] and "is_truncated" not in document["metadata"]


@pytest.mark.parametrize("field", list(event()))
def test_ocsf_leaves_out_no_field(field):
    plain = event()
    changed = {str: "x", int: 5_000_000, bool: True, list: ["x"]}[type(plain[field])]
    seal, [proven], _ = log.checked(plain)
    assert ocsf.activity(seal, proven) != ocsf.activity(seal, proven._replace(event=plain | {field: changed}))


def test_a_redelivery_keeps_its_id_and_a_later_outcome_is_linked():
    unknown = event(code="OUTCOME_UNKNOWN", effect="unknown")
    again = unknown | {"time": unknown["time"] + 90_000_000, "duration_us": 7}
    late = unknown | {"code": "OK", "effect": "applied"}
    settled = event(tool="toolbus.unknown.settle", subject=unknown["call_id"])
    items = rendered(Ocsf(), unknown, again, late, settled)
    assert items[0].id == items[1].id and items[0].stable_time == items[1].stable_time
    assert len({item.id for item in items}) == 3
    assert {json.loads(item.body)["metadata"]["correlation_uid"] for item in items} == {unknown["call_id"]}


def test_a_write_keeps_its_id_on_an_executor_that_lacks_its_tool():
    applied = event(code="OK", effect="applied", tool_effect="write")
    first, again = rendered(Ocsf(), applied, applied | {"tool_effect": "", "args_hash": ""})
    assert first.id == again.id


def test_a_clients_clock_cannot_pick_the_index():
    [item] = rendered(Ocsf(), event(sent_at=2**62))
    assert item.stable_time == item.time


def test_hostile_text_stays_one_field_of_one_json_line():
    body = rendered(Ocsf(), event(tool=HOSTILE))[0].body.decode("ascii")
    assert body.isprintable() and json.loads(body)["api"]["operation"] == HOSTILE


def test_ocsf_is_bounded_and_says_so():
    document = json.loads(rendered(Ocsf(), everywhere("x" * 10_000))[0].body)
    assert document["metadata"]["is_truncated"] and len(json.dumps(document)) < 16_000


def parse_cef(line):
    """The header's fields and the extension's pairs, as the CEF rules read them."""
    parts = re.fullmatch(r"((?:[^\\|]|\\[\\|])*)\|" * 7 + "(.*)", line).groups()
    pairs = re.findall(r"(\w+)=((?:[^\\=]|\\[\\=])*?)(?: (?=\w+=)|$)", parts[7])
    assert " ".join(f"{key}={value}" for key, value in pairs) == parts[7]
    assert len(dict(pairs)) == len(pairs)

    def unescaped(text):
        return re.sub(r"\\(.)", r"\1", text)

    return [unescaped(part) for part in parts[:7]], {key: unescaped(value) for key, value in pairs}


def test_cef_says_who_did_what_and_who_approved():
    [item] = rendered(Cef(), EVENTS[1])
    header, fields = parse_cef(item.body.decode())
    assert header == ["CEF:0", "toolbus", "toolbus", "1", "OK", "lookup_account", "1"]
    assert (fields["suser"], fields["cs1"], fields["cs6"]) == ("u1", "meridian-eu", "boss")
    assert (fields["externalId"], fields["msg"]) == (item.id, '{"n":1}')


@pytest.mark.parametrize(
    "text", [HOSTILE, "a\\", "a|b", " suser=x", "=" * 999, "\\" * 999, "\U0001f600" * 999]
)
def test_hostile_text_stays_one_bounded_field_of_one_cef_line(text):
    line = rendered(Cef(), everywhere(text))[0].body.decode()
    header, fields = parse_cef(line)
    assert line.isprintable() and len(line.encode()) < MAX_MESSAGE_BYTES - 130
    assert fields.keys() == parse_cef(rendered(Cef(), everywhere("x"))[0].body.decode())[1].keys()
    assert header[5] == visible(text, 64)
    assert len(text) > cef.MAX_VALUE_BYTES or fields["suser"] == visible(text)
