"""Text from users and models, made safe to print or log."""

import re

_CUT = "…"

# Python calls these printable, yet they draw nothing: fillers, blanks and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_IDEOGRAPHIC_SPACE = "\u3000"


def visible(text: str, limit: int = 200) -> str:
    """Return `text` as one line in which every character can be seen.

    Control characters, bidi overrides, invisible characters and lone surrogates become Python escapes.
    The result has at most `limit` characters and ends in "…" if it was cut; `limit=0` keeps everything.
    """
    shown = text[: limit + 1] if limit else text
    if not shown.isprintable() or (not shown.isascii() and _BLANK.search(shown)):
        shown = shown.translate({ord(char): _escape(char) for char in set(shown) if _hidden(char)})
    if limit and len(shown) > limit:
        return shown[: limit - 1] + _CUT
    return shown


def _hidden(char: str) -> bool:
    if char.isprintable():
        return _BLANK.match(char) is not None
    return char != _IDEOGRAPHIC_SPACE


def _escape(char: str) -> str:
    return char.encode("unicode_escape").decode()
