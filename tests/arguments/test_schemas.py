"""Tools registered from a JSON Schema, and the closed-object rule."""

import copy

import pytest
from jsonschema import Draft202012Validator

from tests.arguments.refusals import encode, refusal
from toolbus_executor.arguments import Arguments

INT, TEXT = {"type": "integer"}, {"type": "string"}
DRAFT7 = "http://json-schema.org/draft-07/schema#"


def obj(**fields):
    return {"type": "object", "properties": fields}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def tagged(tag, **fields):
    return obj(kind={"const": tag}, **fields) | {"required": ["kind"]}


BASE = {"$defs": {"Base": obj(a=INT)}}
CLOSED = {
    "bare root": ({"type": "object"}, {}, {"z": 1}, "z"),
    "map values": (
        obj(m={"additionalProperties": obj(a=INT)}),
        {"m": {"k": {"a": 1}}},
        {"m": {"k": {"z": 1}}},
        "m.k.z",
    ),
    "free-form": (obj(m={"type": "object"}), {"m": {"k": {"z": 1}}}, {"z": 1}, "z"),
    "said open": (obj(m=obj(a=INT) | {"additionalProperties": True}), {"m": {"z": 1}}, {"z": 1}, "z"),
    "patterns": (obj() | {"patternProperties": {"^x-": INT}}, {"x-a": 1}, {"z": 1}, "z"),
    "ref": (obj(p=ref("Base")) | BASE, {"p": {"a": 1}}, {"p": {"z": 1}}, "p.z"),
    "recursion": (obj(up={"$ref": "#"}), {"up": {"up": {}}}, {"up": {"up": {"z": 1}}}, "up.up.z"),
    "anchor": (
        obj(p={"$ref": "#b"}) | {"$defs": {"B": obj(a=INT) | {"$anchor": "b"}}},
        {"p": {"a": 1}},
        {"p": {"z": 1}},
        "p.z",
    ),
    "bundled": (
        obj(p={"$ref": "b"}) | {"$id": "https://x.test/a", "$defs": {"B": obj(a=INT) | {"$id": "b"}}},
        {"p": {"a": 1}},
        {"p": {"z": 1}},
        "p.z",
    ),
    "pointer": (obj(p=obj(a=INT), q={"$ref": "#/properties/p"}), {"q": {"a": 1}}, {"q": {"z": 1}}, "q.z"),
    "allOf": ({"allOf": [ref("Base"), obj(b=INT)]} | BASE, {"a": 1, "b": 1}, {"a": 1, "z": 1}, "z"),
    "extended and alone": (
        obj(p=ref("Base") | obj(b=INT), q=ref("Base")) | BASE,
        {"p": {"a": 1, "b": 1}},
        {"q": {"b": 1}},
        "q.b",
    ),
    "allOf below": (
        {"allOf": [obj(p=obj(a=INT)), obj(p=obj(b=INT))]},
        {"p": {"a": 1, "b": 1}},
        {"p": {"z": 1}},
        "p.z",
    ),
    "extends itself": (
        obj(a=INT, up={"allOf": [{"$ref": "#"}, obj(b=INT)]}),
        {"up": {"a": 1, "b": 1, "up": {"b": 1}}},
        {"b": 1},
        "b",
    ),
    "other branch": (
        obj(id=INT) | {"oneOf": [tagged("x", a=INT), tagged("y", b=INT)]},
        {"id": 1, "kind": "y", "b": 1},
        {"kind": "y", "a": 1},
        "a",
    ),
    "anyOf": (obj(p={"anyOf": [obj(a=INT), TEXT]}), {"p": {"a": 1}}, {"p": {"z": 1}}, "p.z"),
    "either field": (
        obj(a=INT, b=INT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
        {"a": 1, "z": 1},
        "z",
    ),
    "then": (obj(a=INT) | {"if": obj(a={"const": 1}), "then": obj(b=INT)}, {"a": 1, "b": 1}, {"z": 1}, "z"),
    "unevaluated": ({"allOf": [obj(a=INT)], "unevaluatedProperties": False}, {"a": 1}, {"z": 1}, "z"),
    "draft-07": (
        obj(t={"items": [{"$ref": "#/definitions/B"}], "additionalItems": INT})
        | {"$schema": DRAFT7, "definitions": {"B": obj(a=INT)}},
        {"t": [{"a": 1}, 2]},
        {"t": [{"z": 1}]},
        "t[0].z",
    ),
    "keywords as names": (
        obj(properties=obj(items=INT), definitions=INT),
        {"properties": {"items": 1}, "definitions": 1},
        {"properties": {"z": 1}},
        "properties.z",
    ),
}


@pytest.mark.parametrize("case", CLOSED)
def test_unknown_fields_are_refused_and_the_listed_schema_says_so(case):
    schema, good, bad, name = CLOSED[case]
    before = copy.deepcopy(schema)
    arguments = Arguments.from_schema(schema)
    assert arguments.read(encode(good))[1] == good
    assert f'"{name}" is an unknown field' in refusal(arguments, bad)
    listed = Draft202012Validator(arguments.schema)
    assert listed.is_valid(good)
    assert not listed.is_valid(bad)
    assert schema == before


def test_closing_never_loosens_a_negation_or_a_condition():
    schema = obj(a=INT, b=INT, c=INT) | {"$defs": {"One": obj(a={"const": 1}) | {"required": ["a"]}}}
    assert refusal(Arguments.from_schema(schema | {"not": ref("One")}), {"a": 1, "b": 2})
    conditional = Arguments.from_schema(schema | {"if": ref("One"), "then": {"required": ["c"]}})
    assert '"c" is required' in refusal(conditional, {"a": 1, "b": 2})


def test_draft_07_keeps_its_meaning():
    fields = obj(a={"$ref": "#/definitions/N", "maximum": 1}, b=INT)
    arguments = Arguments.from_schema(
        fields | {"$schema": DRAFT7, "definitions": {"N": INT}, "dependencies": {"a": ["b"]}}
    )
    assert arguments.read(b'{"a":5,"b":1}')[1] == {"a": 5, "b": 1}
    assert '"b" is required' in refusal(arguments, {"a": 5})


def test_null_is_judged_by_the_branch_that_the_value_takes():
    branches = [tagged("x", note=TEXT), tagged("y", note={"type": ["string", "null"]}, n=INT)]
    arguments = Arguments.from_schema(obj(p={"oneOf": branches}))
    assert arguments.read(b'{"p":{"kind":"x","note":null}}')[1] == {"p": {"kind": "x"}}
    assert arguments.read(b'{"p":{"kind":"y","note":null,"n":null}}')[1] == {"p": {"kind": "y", "note": None}}
    assert '"p.kind" must be "x" or "y"' in refusal(arguments, {"p": {"kind": "SECRET"}})
    assert ': "p.n" must be an integer.' in refusal(arguments, {"p": {"kind": "y", "note": None, "n": "1"}})


@pytest.mark.parametrize(
    ("schema", "value", "said"),
    [
        (INT | {"minimum": 1, "maximum": 5}, 9, "an integer, at least 1, at most 5"),
        (TEXT | {"enum": ["a", "b"]}, "SECRET", 'one of ["a", "b"]'),
        ({"enum": [1]}, True, "one of [1]"),
        ({"enum": [f"option{n}" for n in range(500)]}, "SECRET", 'one of ["option0"'),
        (TEXT | {"pattern": "^a$"}, "a\n", 'a string, matching "^a$"'),
        ({"type": "array", "uniqueItems": True}, ["SECRET"] * 2, "an array, with no item twice"),
        ({"oneOf": [INT, {"type": "number"}]}, 1, "only one of: an integer or a number"),
        ({"propertyNames": {"maxLength": 1}}, {"SECRET": 1}, 'valid under {"propertyNames"'),
    ],
)
def test_a_refusal_says_what_is_expected(schema, value, said):
    assert f'"a" must be {said}' in refusal(Arguments.from_schema(obj(a=schema)), {"a": value})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (obj(a={"$ref": "https://schemas.invalid/a.json"}), "never fetched"),
        (obj(a={"$ref": "other.json#/a"}), "never fetched"),
        (obj(a=ref("Missing")), "points at nothing"),
        (obj(a=ref("A")) | {"$defs": {"A": {"anyOf": [ref("A"), INT]}}}, "leads back to itself"),
        (
            ref("0") | {"$defs": {str(n): {"allOf": [ref(n + 1)] * 2} for n in range(40)} | {"40": {}}},
            "parts",
        ),
        ({"not": {"$ref": "#"}}, "leads back to itself"),
        (ref("A") | {"$defs": {"A": False}}, "accepts no arguments"),
        ({"$ref": "#"}, "leads back to itself"),
        (obj(a={"type": "dict"}), "properties/a/type"),
        ({"properties": ["a"]}, "properties"),
        (obj(a={"pattern": "("}), "properties/a/pattern"),
        (obj(a={"pattern": r"(a+)\1"}), "linear time"),
        (obj(a={"pattern": "^(?!a)b|c"}), "linear time"),
        (obj(a={"default": {1}}), "not plain JSON"),
        ({"type": "array"}, "JSON object"),
        ({"$schema": "https://schemas.invalid/meta"}, "not supported"),
        ("{}", "must be a JSON object"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(ValueError, match=cause):
        Arguments.from_schema(schema)


def test_leading_lookahead_is_enforced():
    arguments = Arguments.from_schema(obj(a={"pattern": r"^(?!\.)(?!.*\.\.)(?=.*[(@])[a-z.@]+$"}))
    assert arguments.read(b'{"a":"a.b@c"}')[1] == {"a": "a.b@c"}
    for wrong in (".a@c", "a..b@c", "abc", "A@c"):
        assert '"a" must be matching' in refusal(arguments, {"a": wrong})


# Done naively, each of the next three outlasts the suite's time limit.
def test_a_pattern_cannot_blow_up():
    arguments = Arguments.from_schema(obj(a={"pattern": "^(?=a)(a+)+b"}))
    assert '"a" must be' in refusal(arguments, {"a": "a" * 250_000})


@pytest.mark.parametrize("leaf", [{"n": None}, {"n": "SECRET"}])
def test_a_recursive_union_is_not_tried_once_for_each_path(leaf):
    branches = [obj(a=ref("Node"), n=INT, z={"maximum": limit}) for limit in (1, 2, 3)]
    arguments = Arguments.from_schema(obj(a=ref("Node")) | {"$defs": {"Node": {"anyOf": branches}}})
    value = leaf
    for _ in range(30):
        value = {"a": value, "n": None, "z": 3}
    if leaf["n"] is None:
        assert b"null" not in arguments.read(encode({"a": value}))[0]
    else:
        assert 'a.a.n" must be an integer' in refusal(arguments, {"a": value})


def test_only_the_first_of_many_wrong_items_are_reported():
    arguments = Arguments.from_schema(obj(a={"anyOf": [{"items": INT}, {"type": "null"}]}))
    assert refusal(arguments, {"a": [""] * 80_000}).count("must be an integer") == 5


def test_fields_and_names():
    arguments = Arguments.from_schema({"allOf": [ref("Base"), obj(b={"items": obj(tenant=TEXT)})]} | BASE)
    assert arguments.fields == ("a", "b")
    assert arguments.names() == {"a", "b", "tenant"}


def test_looseness_names_each_field():
    said = {"description": "Said."}
    schema = obj(
        tight=TEXT | said | {"maxLength": 5},
        choice={"enum": ["a"], "type": "string"},
        rows={"type": "array", "items": obj(text=TEXT | said, up=said | {"$ref": "#"})} | said,
        bag={"type": "object"} | said,
        free=said,
    )
    assert set(Arguments.from_schema(schema).looseness()) == {
        "choice: has no description",
        "rows: is an array of any length; set maxItems",
        "rows[].text: is a string of any length; set maxLength",
        "bag: is an open object; declare its fields",
        "free: takes any value; give it a type",
    }
