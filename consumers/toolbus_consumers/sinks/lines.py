"""One event a line, to files or to standard output."""

import asyncio
import errno
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path

from toolbus_consumers.disk import append
from toolbus_consumers.formats import Format, Item, Ocsf
from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks import Busy, Receipt, SinkError
from toolbus_schemas.settings import SettingsError


class RotatingFiles:
    """A new file at each start, each UTC day and past a size. None is renamed, reopened or deleted,
    so a line that a kill has torn stays the last of its file."""

    format = Ocsf(proof=True)
    window = 1

    def __init__(self, settings: SinkSettings, fleet: str) -> None:
        if settings.sink_folder is None:
            raise settings.missing("sink_folder")
        if settings.sink_folder.is_file():
            raise SettingsError(
                f"TOOLBUS_SINK_FOLDER is {settings.sink_folder}, which is a file. Name a folder."
            )
        self._folder, self._limit, self._fleet = settings.sink_folder, settings.sink_file_bytes, fleet
        self._path: Path | None = None
        self._opened, self._size = datetime.now(UTC), 0

    async def send(self, items: Sequence[Item]) -> Receipt:
        now, data = datetime.now(UTC), _joined(items)
        if self._path is None or self._size >= self._limit or now.date() != self._opened.date():
            # The random part keeps apart the forwarders that share a folder.
            name = f"{self._fleet}-audit-{now:%Y%m%dT%H%M%S.%f}Z-{os.urandom(3).hex()}.jsonl"
            self._path, self._opened, self._size = self._folder / name, now, 0
        try:
            await asyncio.to_thread(append, self._path, data)
        except OSError as error:
            cause = f"Cannot write {self._path}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Busy(cause) from None
            raise SinkError(f"{cause}. Check TOOLBUS_SINK_FOLDER.") from None
        self._size += len(data)
        return Receipt()

    async def close(self) -> None:
        """No file stays open between deliveries."""


class Stdout:
    window = 1

    def __init__(self, form: Format) -> None:
        self.format = form

    async def send(self, items: Sequence[Item]) -> Receipt:
        # Not a pooled thread, which the exit would wait for while the reader stalls.
        printed: Future[None] = Future()
        threading.Thread(target=_print, args=(_joined(items), printed), daemon=True).start()
        try:
            await asyncio.wrap_future(printed)
        except OSError as error:
            raise SinkError(f"Cannot write to standard output: {error.strerror}.") from None
        return Receipt()

    async def close(self) -> None:
        """Each delivery is flushed."""


def _print(data: bytes, printed: Future[None]) -> None:
    if printed.set_running_or_notify_cancel():
        try:
            with open(sys.stdout.fileno(), "wb", closefd=False) as out:
                out.write(data)
        except OSError as error:
            printed.set_exception(error)
        else:
            printed.set_result(None)


def _joined(items: Sequence[Item]) -> bytes:
    return b"\n".join([*(item.body for item in items), b""])
