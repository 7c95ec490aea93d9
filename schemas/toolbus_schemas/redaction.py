"""Removes secrets from text and JSON, also where a backend has escaped or encoded them.

Encoders disagree on which characters they escape and how, but all leave letters, digits and `-._` alone.
So one pass looks for the end of one such run of every secret, its anchor. Only if all its runs occur does a
secret's own pattern, which accepts each other character in any spelling, search the text.
"""

import base64
import json
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from html.entities import codepoint2name
from itertools import accumulate
from urllib.parse import quote, quote_plus, unquote

from ahocorasick_rs import BytesAhoCorasick

REDACTED = "[redacted]"

# Shorter pieces of a secret, or of its base64, would match ordinary text.
_SHORTEST_PART = 8
_SHORTEST_ENCODED = 4
_RARE_RUN = 5
_ANCHOR_BYTES = 16  # the index takes time and memory by the length of its anchors

_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9._-]+")
_PIECES = re.compile(rf"({_NEVER_ESCAPED.pattern})|(\\+)|(\r?\n|.)", re.DOTALL)
_PERCENT = "%(?:25){0,2}"
_BACKSLASH = rf"(?:\\(?:u005[cC])?|{_PERCENT}5[cC])"
# Each level of quoting doubles a backslash: this allows three levels.
_MOST_BACKSLASHES = 8
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_BASE64_CHAR = "(?:%2[bBfF]|[A-Za-z0-9+/_-])"
# Only if every kind of break starts with a literal does `re` skip quickly over the text between breaks.
_ESCAPE = rf"\\\\{{0,{_MOST_BACKSLASHES - 1}}}"
_LINE_BREAK = re.compile(rf"(?:\r|\n|{_ESCAPE}[rn]|%0[aAdD]|&#1[03];)(?:[ \t>]|{_ESCAPE}t)*".encode())
_BREAK_STARTS = (b"\n", b"\\n", b"%0", b"&#1")

_URL_PASSWORD = re.compile(r"[\w+.-]+://([^:/@]*):([^/]+)@")
_AUTH_SCHEME = re.compile(r"(?:Bearer|Basic|Token) (\S+)", re.IGNORECASE)
_CREDENTIAL_FIELD = re.compile(r'(?:key|secret|token|password)"\s*:\s*"((?:[^"\\]|\\.)+)"', re.IGNORECASE)


class Redactor:
    """Any thread may use it, while one at a time calls `hide`."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._forms: dict[str, list[_Form]] = {}
        self._index: _Index | None = None
        self.hide(secrets)

    def __reduce__(self) -> tuple[type[Redactor], tuple[list[str]]]:
        return Redactor, (list(self._forms),)

    def hide(self, secrets: Iterable[str]) -> None:
        """These, and no others."""
        wanted = {secret.strip() for secret in secrets} - {""}
        if wanted != self._forms.keys():
            self._forms = {
                secret: self._forms.get(secret) or [form for part in _parts(secret) for form in _forms(part)]
                for secret in wanted
            }
            self._index = _Index({form for forms in self._forms.values() for form in forms})

    def text(self, text: str) -> str:
        if self._index is None:
            return text
        data = _utf8(text)
        pieces, position = [], 0
        for start, end in sorted(self._index.spans(data)):
            if start >= position:
                pieces += [data[position:start], REDACTED.encode()]
            position = max(position, end)
        return b"".join([*pieces, data[position:]]).decode(errors="surrogatepass") if pieces else text

    def json(self, data: bytes) -> bytes:
        """Redact a JSON document's strings, keys and numbers. A redacted number becomes a string."""
        if self._index is None or next(self._index.spans(data), None) is None:
            return data
        value = json.loads(data)
        changes = {text: self.text(text) for text in self._index.matching(_texts(value))}
        redacted = json.dumps(_changed(value, changes), ensure_ascii=False, separators=(",", ":"))
        return redacted.encode(errors="backslashreplace")


@dataclass(frozen=True)
class _Form:
    """One text to find under any escaping. `before` and `after` are patterns that widen the match."""

    text: str
    before: str = ""
    after: str = ""

    @cached_property
    def runs(self) -> list[bytes]:
        return sorted({run.encode() for run in _NEVER_ESCAPED.findall(self.text)}, key=len, reverse=True)

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        pieces = []
        for plain, backslashes, other in _PIECES.findall(self.text):
            if plain:
                pieces.append(re.escape(plain))
            elif backslashes:
                pieces.append(f"{_BACKSLASH}{{{len(backslashes)},{len(backslashes) * _MOST_BACKSLASHES}}}")
            elif other.endswith("\n"):
                pieces.append(_spellings("\r") + "?" + _spellings("\n"))
            else:
                pieces.append(_spellings(other))
        return re.compile(_utf8(self.before + "".join(pieces) + self.after))


class _Index:
    def __init__(self, forms: set[_Form]) -> None:
        ends = {form: [run[-_ANCHOR_BYTES:] for run in form.runs] for form in forms}
        uses = Counter(end for own in ends.values() for end in own)
        by_anchor: dict[bytes, list[_Form]] = {}
        for form, own in ends.items():
            # Long enough to be rare in text; then, as with URLs of one host, what sets this secret apart.
            anchor = max(own, key=lambda end: (min(len(end), _RARE_RUN), -uses[end]), default=b"")
            by_anchor.setdefault(anchor, []).append(form)
        self._unanchored = by_anchor.pop(b"", [])
        self._anchored = list(by_anchor.values())
        self._anchors = BytesAhoCorasick(list(by_anchor))

    def matching(self, texts: list[str]) -> set[str]:
        """The texts that hold a secret. One search of them all costs far less than one of each."""
        encoded = [_utf8(text) for text in texts]
        ends = list(accumulate(len(data) + 1 for data in encoded))
        # UTF-8 never holds this byte, so no match reaches from one text into the next.
        return {texts[bisect_right(ends, start)] for start, _ in self.spans(b"\xff".join(encoded))}

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        yield from self._spans(data)
        # Mail and PEM wrap base64 into lines, so the text is searched again without its line breaks.
        if not any(start in data for start in _BREAK_STARTS):
            return
        if found := list(self._spans(_LINE_BREAK.sub(b"", data))):
            places, removed = [], [0]
            for gap in _LINE_BREAK.finditer(data):
                places.append(gap.start() - removed[-1])
                removed.append(removed[-1] + len(gap[0]))
            for start, end in found:
                yield start + removed[bisect_right(places, start)], end + removed[bisect_left(places, end)]

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        found = {anchor for anchor, _, _ in self._anchors.find_matches_as_indexes(data, overlapping=True)}
        for forms in [self._unanchored, *(self._anchored[anchor] for anchor in found)]:
            for form in forms:
                if all(run in data for run in form.runs):
                    yield from (match.span() for match in form.pattern.finditer(data))


def _texts(document: object) -> list[str]:
    """Each distinct key, string and number of a parsed document."""
    texts: set[str] = set()
    values = [document]
    for value in values:
        if isinstance(value, str):
            texts.add(value)
        elif isinstance(value, dict):
            texts.update(value)
            values += value.values()
        elif isinstance(value, list):
            values += value
        else:
            texts.add(str(value))
    return list(texts)


def _changed(value: object, changes: dict[str, str]) -> object:
    if isinstance(value, str):
        return changes.get(value, value)
    if isinstance(value, list):
        return [_changed(item, changes) for item in value]
    if isinstance(value, dict):
        return _changed_object(value, changes)
    if value is None or isinstance(value, bool) or str(value) not in changes:
        return value
    return REDACTED


def _changed_object(fields: dict[str, object], changes: dict[str, str]) -> dict[str, object]:
    redacted: dict[str, object] = {}
    for position, (key, value) in enumerate(fields.items(), 1):
        shown = changes.get(key, key)
        # Two keys may now read alike, and neither value may be lost.
        while shown != key and (shown in redacted or shown in fields):
            shown += f" {position}"
        redacted[shown] = _changed(value, changes)
    return redacted


def _parts(secret: str) -> set[str]:
    """The secret, and the credentials inside it that a backend would see, and so echo, on their own."""
    inner: list[str] = _CREDENTIAL_FIELD.findall(secret)
    inner += [field.replace("\\n", "\n").replace("\\/", "/").strip() for field in inner]
    if header := _AUTH_SCHEME.fullmatch(secret):
        inner.append(header[1])
    if (url := _URL_PASSWORD.match(secret)) and url[1] != url[2]:
        inner.append(unquote(url[2]))
    parts = {secret, *(part for part in inner if len(part) >= _SHORTEST_PART)}
    if secret.isdecimal() and len(number := secret.lstrip("0")) >= _SHORTEST_ENCODED:
        parts.add(number)
    return parts


def _forms(secret: str) -> Iterator[_Form]:
    yield _Form(secret)
    data = _utf8(secret)
    # A JWT encodes JSON, and OAuth's Basic credentials encode a form.
    quoted = (json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False))
    for spelling in {secret, quote(data), quote(data, safe=""), quote_plus(data), *quoted}:
        yield from _in_base64(_utf8(spelling))


def _in_base64(data: bytes) -> Iterator[_Form]:
    # Inside longer base64, such as Basic credentials, a secret starts at one of three offsets.
    for offset in range(3):
        first, (last, spare_bits) = -(-offset * 8 // 6), divmod((offset + len(data)) * 8, 6)
        # The characters at its edges mix its bits with its neighbours'.
        before = f"{_BASE64_CHAR}?" if offset else ""
        after = f"{_BASE64_CHAR}?(?:=|%3[dD]){{0,2}}" if spare_bits else ""
        if last - first >= _SHORTEST_ENCODED:
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                yield _Form(encode(bytes(offset) + data)[first:last].decode(), before, after)


def _spellings(char: str) -> str:
    """A pattern for one character as JSON, URLs, HTML and `repr` write it, also one inside another."""
    code, data = ord(char), _utf8(char)
    slashes = f"{_BACKSLASH}{{1,{_MOST_BACKSLASHES}}}"
    utf16 = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escaped = [
        "".join(f"{_PERCENT}{byte:02x}" for byte in data),
        "".join(f"{slashes}x{byte:02x}" for byte in data),
        "".join(f"{slashes}u{unit}" for unit in utf16),
        f"{slashes}(?:x{code:02x}|U{code:08x})",
        f"&#(?:0?{code}|x0?{code:x});",
    ]
    if name := ("apos" if char == "'" else codepoint2name.get(code)):
        escaped.append(f"&{name};")
    if char in _SHORT_ESCAPES:
        escaped.append(slashes + _SHORT_ESCAPES[char])
    if char in "\"'/":
        escaped.append(f"{slashes}(?:{char}|{_PERCENT}{code:02x})")
    if char == " ":
        escaped.append(rf"\+|{_PERCENT}2b")
    return f"(?:(?i:{'|'.join(escaped)})|{re.escape(char)})"


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
