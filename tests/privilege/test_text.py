import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_schemas.text import visible


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\r\nb\t", r"a\r\nb\t"),
        ("\x1b[2J\x9b\x7f", r"\x1b[2J\x9b\x7f"),
        ("pay \u202e005", r"pay \u202e005"),
        ("a\u200bb\ufeff\u2028", r"a\u200bb\ufeff\u2028"),
        ("a\u3164\ufe0f\U000e0041\U000e0100", r"a\u3164\ufe0f\U000e0041\U000e0100"),
        ("\ud800", r"\ud800"),
    ],
)
def test_hidden_characters_become_escapes(text, shown):
    assert visible(text) == shown


def test_ordinary_text_stays():
    text = 'Zoë 東京\u3000חשמל नमस्ते 🙂 C:\\dir "x"'
    assert visible(text) == text


def test_limit():
    assert visible("x" * 200) == "x" * 200
    assert visible("x" * 201) == "x" * 199 + "…"
    assert visible("\n" * 5000, limit=0) == r"\n" * 5000


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(0, 0x10FFFF).map(chr)).map("".join), st.integers(1, 40))
def test_any_text_is_bounded_printable_and_settled(text, limit):
    shown = visible(text, limit)
    assert len(shown) <= limit
    assert shown.replace("\u3000", "").isprintable()
    assert visible(shown, limit) == shown
