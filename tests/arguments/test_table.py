"""What a model sends, row by row, for both kinds of tool."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.arguments.refusals import refusal
from toolbus_executor.arguments import Arguments, InvalidArguments


class Line(BaseModel):
    sku: str
    quantity: int = 1


class Order(BaseModel):
    count: int = 1
    price: float = 0
    note: str = ""
    coupon: str | None = "WELCOME"
    lines: list[Line] = []
    extra: dict = {}


@pytest.fixture(scope="module", params=["model", "schema"])
def order(request):
    if request.param == "model":
        return Arguments.from_model(Order)
    return Arguments.from_schema(Order.model_json_schema())


def nested(depth):
    return b'{"extra":{"a":' + b"[" * (depth - 2) + b"]" * (depth - 2) + b"}}"


@pytest.mark.parametrize("raw", [b"", b" \n", b'""', b"null", b"{}", b'"{}"'])
def test_nothing_is_an_empty_object_and_is_then_validated(order, raw):
    assert order.read(raw)[0] == b"{}"
    assert '"sku" is required' in refusal(Arguments.from_model(Line), raw)


def test_an_object_encoded_twice_is_unwrapped_once(order):
    twice = json.dumps('{"count": 2}')
    assert order.read(twice.encode())[0] == b'{"count":2}'
    assert "one JSON object" in refusal(order, json.dumps(twice).encode())
    assert "duplicate key" in refusal(order, json.dumps('{"count":1,"count":2}').encode())


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("3.0", 3),
        ("3e2", 300),
        ("-0.0", 0),
        ("9007199254740993.0", 2**53 + 1),
        ("1e30", 10**30),
        (str(10**40 + 1), 10**40 + 1),
    ],
)
def test_a_whole_number_is_an_integer(order, written, meant):
    canonical, value = order.read(b'{"count":%s}' % written.encode())
    count = dict(value)["count"]
    assert (canonical, count, type(count)) == (b'{"count":%d}' % meant, meant, int)


def test_a_large_number_stays_a_float(order):
    assert repr(dict(order.read(b'{"price":6.022e23}')[1])["price"]) == "6.022e+23"


def test_null_for_an_optional_field_is_absent_unless_the_field_takes_null(order):
    raw = b'{"note":null,"coupon":null,"lines":[{"sku":"a","quantity":null}],"extra":{"a":null}}'
    canonical, value = order.read(raw)
    assert canonical == b'{"coupon":null,"extra":{"a":null},"lines":[{"sku":"a"}]}'
    assert dict(value)["coupon"] is None


@pytest.mark.parametrize(
    ("raw", "said"),
    [
        (b'{"tenant":"SECRET"}', '"tenant" is an unknown field (known: count, price'),
        (b'{"tenant":null}', '"tenant" is an unknown field'),
        (b'{"lines":[{"sku":"a"},{"sku":"a","x":"SECRET"}]}', '"lines[1].x" is an unknown field'),
        (b'{"count":"3"}', '"count" must be an integer'),
        (b'{"count":true}', '"count" must be an integer'),
        (b'{"count":3.5}', '"count" must be an integer'),
        (b'{"coupon":3}', '"coupon" must be a string or null'),
        (b'{"lines":"[\\"SECRET\\"]"}', '"lines" must be an array'),
        (b'{"lines":[null]}', '"lines[0]" must be an object'),
        (b'{"lines":[{"sku":null}]}', '"lines[0].sku" must be a string'),
        (b'{"count":"x","note":1}', '"count" must be an integer; "note" must be a string'),
        (b'{"note":"SECRET', "cut off"),
        (b'{"count":1}{"count":2}', "exactly one object"),
        (b'{"extra":{"SECRET":1,"SECRET":2}}', "duplicate key"),
        (b'{"note":"a","\\u006eote":"b"}', "duplicate key"),
        (b'{"price":NaN}', '"price" must be a finite number in range: NaN'),
        (b'{"extra":{"a":[-Infinity]}}', '"extra.a[0]" must be a finite number'),
        (b'{"price":1e999}', '"price" must be a finite number'),
        (b'{"price":1e99999999999999999999}', '"price" must be a finite number'),
        (b'{"price":' + b"9" * 400 + b"}", '"price" is a number out of range'),
        (b'{"count":' + b"9" * 200_000 + b"}", "out of range"),
        (b'{"note":"\\ud83d"}', "half a surrogate pair"),
        (b'{"note":"\\ude00"}', "half a surrogate pair"),
        (b'{"note":"\xed\xa0\xbd"}', "half a surrogate pair"),
        (b"{'note': 'SECRET'}", "not JSON"),
        (b'{"count":1,}', "not JSON"),
        (b'["SECRET"]', "one JSON object"),
        (b'{"note":"' + b"x" * 256 * 1024 + b'"}', "256 KiB"),
        (b'{"extra":{"a":[' + b"1e18," * 50_000 + b"1]}}", "256 KiB"),
        (nested(33), "deeper than 32"),
        (nested(100_000), "deeper than 32"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_refusals_name_the_field_or_the_cause(order, raw, said):
    assert said in refusal(order, raw)


def test_the_limits_themselves_are_allowed(order):
    largest = b'{"note":"' + b"x" * (256 * 1024 - 11) + b'"}'
    assert order.read(largest)[0] == largest
    assert order.read(nested(32))[0] == nested(32)


def test_canonical_json_ignores_spelling_and_holds_no_defaults(order):
    one = order.read(b'{ "price": 2.50, "note": "\\u00e9", "extra": {"b": 1.0, "a": 2} }')[0]
    assert one == '{"extra":{"a":2,"b":1},"note":"é","price":2.5}'.encode()


def test_unknown_names_are_cut_and_escaped(order):
    names = {f'{n}\n\x1b[2J\x7f\u202e"' + "x" * 5000: 1 for n in range(20)}
    assert '"0\\n\\u001b[2J\\u007f\\u202e\\"xxx' in refusal(order, json.dumps(names).encode())


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
KEYS = st.sampled_from([*Order.model_fields, *Line.model_fields])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(data=st.dictionaries(KEYS, VALUES, max_size=2) | st.fixed_dictionaries({"price": st.floats()}))
def test_anything_is_refused_or_reads_again_the_same(order, data):
    try:
        canonical, value = order.read(json.dumps(data).encode())
    except InvalidArguments as refused:
        assert len(str(refused)) <= 400
    else:
        assert order.read(canonical) == (canonical, value)
