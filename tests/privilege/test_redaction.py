import base64
import html
import json
import re
import textwrap
from urllib.parse import quote, quote_plus

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_schemas.redaction import Redactor

SECRETS = [
    "sk_test_4eC39HqLyjWDarjt",
    "p@ss/w+rd \"q\" 'r' \\\\ <&>~100%",
    "пароль🔑",
    "-----BEGIN KEY-----\nMIIEvQIBADANBg+/\nkqhkiG9w0BAQEF==\n-----END KEY-----",
]
ECHOES = {
    "plain": str,
    "json": lambda s: json.dumps(s)[1:-1],
    "json with escaped slashes": lambda s: json.dumps(s)[1:-1].replace("/", "\\/"),
    "json of .NET": lambda s: re.sub("[+<>&']", lambda m: f"\\u{ord(m[0]):04X}", json.dumps(s)[1:-1]),
    "json in json": lambda s: json.dumps(json.dumps(s)[1:-1])[1:-1],
    "url path": quote,
    "url form": quote_plus,
    "url in lower case": lambda s: re.sub("%..", lambda m: m[0].lower(), quote(s, safe="@")),
    "url in url": lambda s: quote(quote_plus(s)),
    "json in url": lambda s: quote(json.dumps(s)[1:-1], safe=""),
    "repr": lambda s: repr(s)[1:-1],
    "repr of bytes": lambda s: repr(s.encode())[2:-1],
    "ascii": lambda s: ascii(s)[1:-1],
    "html": html.escape,
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "base64": lambda s: base64.b64encode(s.encode()).decode(),
    "base64url": lambda s: base64.urlsafe_b64encode(s.encode()).decode().rstrip("="),
    "base64 in lines": lambda s: base64.encodebytes(s.encode()).decode().strip(),
    "base64 in short lines": lambda s: "\r\n  ".join(textwrap.wrap(ECHOES["base64"](s), 9)),
    "base64 in lines in json": lambda s: ECHOES["json"](ECHOES["base64 in short lines"](s)),
    "base64 in a folded header": lambda s: "\r\n\t".join(textwrap.wrap(ECHOES["base64"](s), 9)),
    "base64 in lines in url": lambda s: quote_plus(ECHOES["base64 in lines"](s)),
    "json in base64": lambda s: ECHOES["base64"](ECHOES["json"](s)),
    "url form in base64": lambda s: ECHOES["base64"](quote_plus(s)),
}


@pytest.fixture(scope="module")
def redactor():
    return Redactor(SECRETS)


@pytest.mark.parametrize("echo", ECHOES)
def test_every_echo_is_redacted(redactor, echo):
    for secret in SECRETS:
        text = f"bad key ({ECHOES[echo](secret)}), sorry"
        assert redactor.text(text) == "bad key ([redacted]), sorry"
        for encoded in (orjson.dumps([text]), json.dumps([text]).encode()):
            assert orjson.loads(redactor.json(encoded)) == ["bad key ([redacted]), sorry"]


@pytest.mark.parametrize("user", ["", "a", "ab", "abc"])
def test_basic_credentials_keep_no_bit_of_the_secret(user):
    def shown(password):
        header = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
        return Redactor([password]).text(header)

    assert shown("hunter2-hunter2") == shown("0ther-password~")
    assert shown("hunter2-hunter2").endswith("[redacted]")


def test_lines_around_a_wrapped_secret_stay():
    assert Redactor(["hunter2-hunter2"]).text("a\nb\nhunter2\n-hunter2\nc") == "a\nb\n[redacted]\nc"


def test_keys_and_numbers():
    data = b'{"key-one":1,"key-two":2,"pin":48151623,"as_float":48151623.0,"n":7123,"big":%d}' % 2**70
    redacted = json.loads(Redactor(["key-one", "key-two", "48151623", "007123"]).json(data))
    assert redacted == {
        "[redacted]": 1,
        "[redacted] 2": 2,
        "pin": "[redacted]",
        "as_float": "[redacted]",
        "n": "[redacted]",
        "big": 2**70,
    }


@pytest.mark.parametrize("secret", ['","', "true", "nabc", "u00e9"])
def test_json_syntax_that_looks_like_a_secret_is_left_alone(secret):
    value = ["a", "b", True, "\nabc", "é", "\ud800"]
    data = json.dumps(value, separators=(",", ":")).encode()
    assert json.loads(Redactor([secret]).json(data)) == value


def test_a_secret_that_shows_only_once_decoded():
    data = rb'["hunter2-hunter2", {"a": [1, "\u0068unter2-hunter2!"]}]'
    assert Redactor(["hunter2-hunter2"]).json(data) == b'["[redacted]",{"a":[1,"[redacted]!"]}]'


def test_each_string_is_judged_on_its_own():
    clean = ["", "é" * 40, "4815\n", "1623", 4815, 1623, None]
    hits = [f"48151623{'é' * n}" for n in range(20)]
    redacted = json.loads(Redactor(["48151623"]).json(json.dumps(clean + hits).encode()))
    assert redacted == clean + [hit.replace("48151623", "[redacted]") for hit in hits]


def test_overlapping_secrets_leave_nothing():
    assert Redactor(["abcdef", "defghi", "cde"]).text("<abcdefghi>") == "<[redacted]>"


@pytest.mark.parametrize(
    "secret",
    [
        "postgres://app:s3cr3t%40pw@db.internal/app",
        "Bearer s3cr3t@pw",
        '{"project": "app", "private_key": "s3cr3t@pw"}',
    ],
)
def test_the_credential_inside_a_secret(secret):
    assert Redactor([secret]).text("app: s3cr3t@pw refused") == "app: [redacted] refused"


def test_clean_input_is_returned_as_it_is(redactor):
    data, text = b'{"a": 1.0}', "nothing \ud800 here"
    for each in (redactor, Redactor(), Redactor(["", "\n"])):
        assert each.json(data) is data
        assert each.text(text) is text


def test_a_flood_of_backslashes_does_not_hang():
    text = "\\" * 2000 + "anchor"
    assert Redactor(['\\\\\\"\\/anchor!']).text(text) == text


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(min_size=1, max_size=8), st.text(max_size=8), st.sampled_from(["plain", "json", "url form"]))
def test_any_secret_leaves_valid_json(middle, around, echo):
    secret = f"Zq{middle}Qz"
    echoed = f"{around}{ECHOES[echo](secret)}{around}"
    [(key, [value])] = orjson.loads(Redactor([secret]).json(orjson.dumps({echoed: [echoed]}))).items()
    assert key == value == f"{around}[redacted]{around}"


def test_long_secrets_that_end_alike_are_told_apart():
    first, second, other = (f"{start}{'0123456789' * 50}" for start in "abc")

    assert Redactor([first, second]).text(f"{first} {second} {other}") == f"[redacted] [redacted] {other}"
