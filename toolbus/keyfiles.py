"""A folder with the three roles' key files."""

import fcntl
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from toolbus_schemas import keygen
from toolbus_schemas.keys import ROLES, KeyFile, KeysError


def path_of(folder: Path, role: str) -> Path:
    return folder / f"{role}.json"


def create(folder: Path, issuer: str) -> None:
    with _writing(folder):
        for path in (path_of(folder, role) for role in ROLES):
            if path.exists():
                raise KeysError(f"{path} exists. Use `toolbus keys rotate`, or another folder.")
        _write(folder, keygen.generate(issuer))


def read(folder: Path) -> keygen.Documents:
    for role in ROLES:
        if not path_of(folder, role).exists():
            raise KeysError(
                f"There is no {path_of(folder, role)}. Give the folder of all three key files as --dir."
            )
        KeyFile(path_of(folder, role), role)  # names whatever is wrong with it
    return {role: json.loads(path_of(folder, role).read_bytes()) for role in ROLES}


def change(folder: Path, step: Callable[[keygen.Documents], None]) -> None:
    read(folder)  # which names a missing folder
    with _writing(folder):
        documents = read(folder)
        step(documents)
        _write(folder, documents)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Under a lock, or one of two changes at once would be lost."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        held = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(held, fcntl.LOCK_EX)
            yield
        finally:
            os.close(held)
    except OSError as error:
        raise KeysError(f"Cannot write keys to {folder}: {error.strerror}.") from None


def _write(folder: Path, documents: keygen.Documents) -> None:
    """A file is replaced whole, since running processes read it at any moment. A new one is private."""
    drafts: dict[Path, Path] = {}
    try:
        for role, document in documents.items():
            path = path_of(folder, role).resolve()
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
                drafts[path] = Path(draft.name)
                if path.exists():  # whoever could read it must still be able to
                    old = path.stat()
                    os.fchown(draft.fileno(), old.st_uid, old.st_gid)
                    os.fchmod(draft.fileno(), old.st_mode & 0o777)
                draft.write(json.dumps(document, indent=2) + "\n")
                draft.flush()
                os.fsync(draft.fileno())
        # Only now, so that a full disk leaves the three in step.
        for path, written in drafts.items():
            written.replace(path)
    finally:
        for written in drafts.values():
            written.unlink(missing_ok=True)
