"""Reading a small file that a command was pointed at."""

import json
import sys
from pathlib import Path

from toolbus.cli.failures import BAD_USAGE, fail
from toolbus_schemas.text import visible

_MOST_BYTES = 1024 * 1024


def read_text(path: str) -> str:
    """The file's text, or with "-" standard input's. PowerShell's `>` writes UTF-16, so that is read too."""
    name = "Standard input" if path == "-" else visible(path)
    try:
        with sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            fail(f"{name} is larger than 1 MiB.", BAD_USAGE)
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        fail(f"Cannot read {name}: {error.strerror}.", BAD_USAGE)
    except UnicodeDecodeError:
        fail(f"{name} is not UTF-8 text. Save it as UTF-8.", BAD_USAGE)
