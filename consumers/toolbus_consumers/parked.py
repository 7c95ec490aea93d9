"""What a forwarder could not ship. It is on disk before its offset is committed."""

import os
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson

from toolbus_consumers.disk import append, sync_folder
from toolbus_consumers.formats import Item
from toolbus_consumers.ocsf import line
from toolbus_consumers.sinks import SinkError
from toolbus_schemas.bus import Headers, Record

VERSION = 1


@dataclass(frozen=True)
class Held:
    """A record that named an unknown key."""

    topic: str
    partition: int
    offset: int
    value: bytes
    key: None = None
    headers: Headers = ()


class Parked:
    def __init__(self, folder: Path, group: str) -> None:
        self._folder, self._group = folder, group
        # A file of its own, so that nothing is ever written behind a line that a kill has torn.
        self.refused_path = folder / f"{group}.refused.{_unique()}.jsonl"

    def refuse(self, refusals: Iterable[tuple[Item, str]]) -> None:
        entries = [
            {"id": item.id, "time": item.time, "reason": reason[:1000], "event": item.body.decode()}
            for item, reason in refusals
        ]
        self._write(self.refused_path, entries)

    def hold(self, records: Iterable[Record]) -> None:
        entries = [
            {"at": [one.topic, one.partition, one.offset], "record": b64encode(one.value or b"").decode()}
            for one in records
        ]
        path = self._folder / f"{self._group}.held.{_unique()}.jsonl"
        # Whole or not at all, since another forwarder of the group may be reading the folder.
        self._write(path.with_suffix(".tmp"), entries, then=path)

    def held_files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._folder.glob(f"{self._group}.held.*.jsonl"))

    def _write(self, path: Path, entries: Iterable[Mapping[str, object]], then: Path | None = None) -> None:
        try:
            append(path, b"".join(line({"version": VERSION, **entry}) + b"\n" for entry in entries))
            if then:
                path.rename(then)
                sync_folder(self._folder)
        except OSError as error:
            raise SinkError(
                f"Cannot park events in {path}: {error.strerror}. Check TOOLBUS_SINK_PARKED_FOLDER."
            ) from None


def read_held(path: Path) -> Iterator[Held]:
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                entry = orjson.loads(text)
                topic, partition, offset = entry["at"]
                yield Held(topic, partition, offset, b64decode(entry["record"]))
            except ValueError, KeyError, TypeError:
                raise SinkError(f"Line {number} of {path} is damaged. Move that file away.") from None


def _unique() -> str:
    return f"{time.time_ns()}-{os.urandom(3).hex()}"
