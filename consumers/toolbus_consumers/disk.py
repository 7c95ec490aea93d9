"""Writing that outlasts a crash."""

import os
from pathlib import Path


def append(path: Path, data: bytes) -> None:
    """Return once `data` is on disk. Raises `OSError`, and then leaves no part of it behind."""
    path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        size = file.tell()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(file.fileno(), rest) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
    if size == 0:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
