"""Tool names that every provider takes."""

import hashlib
import re

_PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def portable_name(name: str) -> str:
    """The name itself if it works everywhere; else a readable form, with a digest that keeps it apart."""
    if _PORTABLE.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    return f"{readable[:53]}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"
