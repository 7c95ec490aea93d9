"""Verifying the files that the JSON Lines sink wrote: a seal's line, then a line for each of its events."""

from base64 import b64decode
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jiter
import orjson

from toolbus_consumers import ocsf
from toolbus_consumers.batches import Checked, Seal, authenticate, check_events
from toolbus_consumers.findings import Finding, Kind
from toolbus_consumers.verifier import Report, Verifier
from toolbus_schemas.keys import KeyFile, Keys
from toolbus_schemas.text import visible

MAX_LINE_BYTES = 2 * 1024 * 1024
# Lines held under one seal, beyond those it lists. A genuine batch is at most a Kafka record.
MAX_EXTRA_LINES = 1000
MAX_BATCH_BYTES = 64 * 1024 * 1024
_SEAL_START = b'{"class_uid":0,'


class _Line(NamedTuple):
    number: int
    text: bytes
    signed: bytes  # what the line says was signed


@dataclass
class _Batch:
    seal: Seal
    where: str
    lines: list[_Line] = field(default_factory=list)
    size: int = 0

    def has_room(self) -> bool:
        listed = self.seal.end - self.seal.head["first"]
        return len(self.lines) < listed + MAX_EXTRA_LINES and self.size < MAX_BATCH_BYTES


def verify_files(paths: Iterable[Path], keys: Keys | KeyFile, whole: bool = False) -> Report:
    """The files may come in any order. With `whole`, each chain must be there from event 0."""
    verifier = Verifier(keys, "", whole)
    cut_short = []
    # The sink's names sort by time, which leaves the fewest holes to remember.
    for path in sorted(set(paths)):
        with path.open("rb") as stream:
            reader = _Reader(verifier, path)
            reader.read(stream)
            cut_short += reader.cut_short
    for checked, where in cut_short:
        # A forwarder that is killed between two lines writes that batch again when it starts.
        if checked.seal and not verifier.covers(checked.seal):
            verifier.add(checked, where, where)
    return verifier.report()


class _Reader:
    def __init__(self, verifier: Verifier, path: Path) -> None:
        self.cut_short: list[tuple[Checked, str]] = []
        self._verifier, self._path = verifier, path
        self._batch: _Batch | None = None

    def read(self, stream: BinaryIO) -> None:
        for number, raw in enumerate(_lines(stream), 1):
            if text := raw.removeprefix(BOM_UTF8).strip():
                if (parsed := _parsed(text)) is not None:
                    self._take(number, text, parsed)
                else:
                    self._take_broken(number, text, last=not raw.endswith(b"\n"))
        self._end_batch()

    def _take_broken(self, number: int, text: bytes, last: bool) -> None:
        # Where the next start has written on behind a torn line, as after `>>` or `cat`, a seal follows it.
        torn, start, rest = (text, b"", b"") if last else text.rpartition(_SEAL_START)
        if torn and _is_cut_off(torn):
            self._verifier.notes.append(f"{self._at(number)} was cut off in writing, and is left out.")
            self._end_batch(torn=True)
        elif whole := _parsed(torn):  # it lacks only its newline
            self._take(number, torn, whole)
        else:
            self._take(number, text, None)
            return
        if start:
            self._take(number, start + rest, _parsed(start + rest))

    def _take(self, number: int, text: bytes, parsed: object) -> None:
        document = parsed if isinstance(parsed, dict) else {}
        kind = document.get("class_uid")
        if kind == ocsf.BASE_EVENT:
            self._end_batch()
            self._start_batch(self._at(number), text, document)
        elif kind == ocsf.DETECTION_FINDING:
            said = visible(str(document.get("message")), 400)
            self._found(Kind.ALERT, self._at(number), f"an alert, which is not signed, says: {said}")
        elif self._batch and self._batch.has_room():
            self._batch.lines.append(_Line(number, text, _base64(document.get("raw_data"))))
            self._batch.size += len(text)
        elif "class_uid" in document:
            self._found(Kind.FORGED, self._at(number), "no good seal covers this line")
        else:
            self._found(Kind.UNREADABLE, self._at(number), "not a line that the file sink writes")

    def _start_batch(self, where: str, text: bytes, document: dict[str, Any]) -> None:
        unmapped = document.get("unmapped")
        signature = _base64(unmapped.get("signature") if isinstance(unmapped, dict) else None)
        keys = self._verifier.keys.current()
        seal = authenticate(_base64(document.get("raw_data")), signature, where, keys, None)
        if isinstance(seal, Finding):
            self._verifier.found([seal])
            return
        if not _says(text, ocsf.seal_event(seal)):
            self._found(Kind.ALTERED, where, "this seal's line differs from what was signed")
        self._batch = _Batch(seal, where)

    def _end_batch(self, torn: bool = False) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        checked = self._check(batch)
        unwritten = range(batch.seal.head["first"] + len(batch.lines), batch.seal.end)
        if unwritten and [finding.first for finding in checked.findings] == list(unwritten):
            self._verifier.compare(batch.seal, batch.where)
            if not torn:
                self.cut_short.append((checked._replace(events=[]), batch.where))
        else:
            self._verifier.add(checked, batch.where, self._path)

    def _check(self, batch: _Batch) -> Checked:
        seal, lines = batch.seal, batch.lines

        def where(place: int | None) -> str:
            return batch.where if place is None else self._at(lines[place].number)

        _, events, findings = check_events(seal, [line.signed for line in lines], where)
        chain, good = seal.head["chain"], []
        for proven in events:
            if _says(lines[proven.place].text, ocsf.activity(seal, proven, proof=True)):
                good.append(proven)
            else:
                detail = f"it differs from what was signed for call {visible(proven.event['call_id'])}"
                findings.append(
                    Finding(Kind.ALTERED, where(proven.place), detail, chain, proven.number, proven.number)
                )
        if len(events) < len(lines):
            # A further copy of a line is harmless, but not other words beside the same signed bytes.
            genuine = {proven.raw for proven in events}
            checked_texts = {lines[proven.place].text for proven in events}
            findings += [
                Finding(Kind.FORGED, self._at(line.number), "this line borrows another's proof", chain)
                for line in lines
                if line.signed in genuine and line.text not in checked_texts
            ]
        return Checked(seal, good, findings)

    def _at(self, number: int) -> str:
        return f"{self._path}:{number}"

    def _found(self, kind: Kind, where: str, detail: str) -> None:
        self._verifier.found([Finding(kind, where, detail)])


def _lines(stream: BinaryIO) -> Iterator[bytes]:
    while line := stream.readline(MAX_LINE_BYTES):
        if len(line) == MAX_LINE_BYTES:
            while line and not line.endswith(b"\n"):
                line = stream.readline(MAX_LINE_BYTES)
            line = b"(too long)\n"
        yield line


def _parsed(text: bytes) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


def _is_cut_off(text: bytes) -> bool:
    """Whether it is the start of a JSON value, with no whole one that a reader could take for an event."""
    try:
        jiter.from_json(text)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def _base64(text: Any) -> bytes:
    try:
        return b64decode(text)
    except TypeError, ValueError:
        return b""


def _says(text: bytes, document: ocsf.Document) -> bool:
    """Whether the line holds just this document. Spacing and the order of keys are free."""
    if text == ocsf.line(document):
        return True
    try:
        # With a key given twice, readers would disagree about its value.
        found = orjson.dumps(jiter.from_json(text, catch_duplicate_keys=True), option=orjson.OPT_SORT_KEYS)
    except ValueError, TypeError:
        return False
    return found == orjson.dumps(document, option=orjson.OPT_SORT_KEYS)
