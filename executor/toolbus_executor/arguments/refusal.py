"""The sentence a model reads when its arguments are refused."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice

MAX_CHARS = 400
MAX_PROBLEMS = 5

Path = tuple[str | int, ...]


class InvalidArguments(Exception):
    """`str()` is for the model: it names fields and causes, never a rejected value."""

    @classmethod
    def of(cls, problems: Iterable[str]) -> InvalidArguments:
        """Word the first few problems. The rest are never computed."""
        opening, closing = "Invalid arguments: ", "."
        room = MAX_CHARS - len(opening) - len(closing)
        first, *others = dict.fromkeys(islice(problems, MAX_PROBLEMS))
        text = clip(first, room)
        for problem in others:
            if len(text) + len(problem) + 2 <= room:
                text += f"; {problem}"
        return cls(opening + text + closing)


def invalid(problem: str) -> InvalidArguments:
    return InvalidArguments.of([problem])


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def field(path: Sequence[str | int]) -> str:
    """Name a place as `"items[2].sku"`. Keys may be model text, so they are cut and escaped."""
    if not path:
        return "the arguments"
    steps = (f"[{step}]" if isinstance(step, int) else f".{_harmless(step)}" for step in path)
    text = "".join(steps).removeprefix(".")
    return f'"{text}"' if len(text) <= 120 else f'"{text[:40]}...{text[-77:]}"'


def _harmless(key: str) -> str:
    plain = (c if c.isprintable() and c not in '"\\' else json.dumps(c)[1:-1] for c in key[:65])
    return clip("".join(plain), 64)
