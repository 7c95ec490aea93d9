"""Logging for toolbus's own processes: one bounded, redacted line per record on stderr."""

import json
import logging
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal

from opentelemetry import trace

from toolbus_schemas.text import visible

# These keep a usual line under 16 KiB, where container runtimes split it.
_MESSAGE_CHARS = 2000
_FIELD_CHARS = 300
_NAME_CHARS = 64
_MOST_FIELDS = 20
_MOST_EXCEPTIONS = 4
_MOST_FRAMES = 10

# Below these levels they log URLs, headers or whole records.
_FLOORS = {
    **dict.fromkeys(["httpx", "httpcore", "httpx2", "httpcore2", "urllib3"], logging.WARNING),
    "aiokafka": logging.INFO,
}
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_OWN = {"time", "level", "logger", "exception", "trace_id", "span_id"}


def configure_logging(
    level: str, format: Literal["json", "text"], redact: Callable[[str], str] | None = None
) -> None:
    """Send all logging to stderr, and nowhere else. `redact` sees each text before it is cut."""
    number = logging.getLevelNamesMapping().get(level.upper())
    if number is None:
        raise ValueError(f'"{visible(level)}" is not a log level: use debug, info, warning or error.')
    if format not in _WRITERS:
        raise ValueError(f'"{visible(format)}" is not a log format: use json or text.')
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(_WRITERS[format], redact or str))
    logging.basicConfig(level=number, handlers=[handler], force=True)
    logging.captureWarnings(True)
    threading.excepthook = sys.unraisablehook = _log_uncaught
    for name, floor in _FLOORS.items():
        logging.getLogger(name).setLevel(max(number, floor))


def _log_uncaught(uncaught: Any) -> None:
    """Python would print it as it is, secrets and all."""
    if uncaught.exc_type is not SystemExit:
        logging.getLogger("toolbus").error("A thread or a finalizer failed.", exc_info=uncaught.exc_value)


class _Formatter(logging.Formatter):
    def __init__(self, write: Callable[[dict[str, object]], str], redact: Callable[[str], str]) -> None:
        super().__init__()
        self._write = write
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": self._clean(record.name, _NAME_CHARS),
            "message": self._clean(_message(record), _MESSAGE_CHARS),
        }
        extra = ((name, value) for name, value in vars(record).items() if name not in _STANDARD)
        for name, value in islice(extra, _MOST_FIELDS):
            fields[f"extra_{name}" if name in _OWN else self._clean(name, _NAME_CHARS)] = self._field(value)
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            fields["trace_id"] = trace.format_trace_id(span.trace_id)
            fields["span_id"] = trace.format_span_id(span.span_id)
        if record.exc_info and (error := record.exc_info[1]) is not None:
            chain = islice(_chain(error), _MOST_EXCEPTIONS)
            fields["exception"] = "\nfrom ".join(self._describe(link) for link in chain)
        return self._write(fields)

    def _clean(self, value: object, limit: int) -> str:
        return visible(self._redact(_text(value)), limit)

    def _field(self, value: object) -> object:
        """The value itself where it is plain JSON with nothing to hide or cut; otherwise its text."""
        shown = self._clean(value, _FIELD_CHARS)
        return value if shown == _text(value) and _is_json(value) else shown

    def _describe(self, error: BaseException) -> str:
        # `traceback.format_exception` indents lines in a group, which would hide a secret that spans them.
        places = [
            f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        lines = [f"{type(error).__name__}: {self._clean(error, _FIELD_CHARS * 2)}"]
        lines += [f"  at {self._clean(place, _FIELD_CHARS)}" for place in places[::-1][:_MOST_FRAMES]]
        return "\n".join(lines)


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception:
        # Left to itself, logging would print the arguments unredacted.
        return f"{_text(record.msg)} (bad arguments: {_text(record.args)})"


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _is_json(value: object, depth: int = 4) -> bool:
    if isinstance(value, list | tuple):
        return depth > 0 and all(_is_json(item, depth - 1) for item in value)
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_json([*value, *value.values()], depth)
    if type(value) is str:
        return visible(value, 0) == value
    return value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, then its causes and, for a group, its members."""
    errors = [error]
    for link in errors:
        yield link
        members = link.exceptions[:_MOST_EXCEPTIONS] if isinstance(link, BaseExceptionGroup) else ()
        cause = link.__cause__ if link.__suppress_context__ else link.__context__
        errors += [other for other in (*members, cause) if other is not None and other not in errors]


def _json_line(fields: dict[str, object]) -> str:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _text_line(fields: dict[str, object]) -> str:
    start = [
        fields.pop("time"),
        str(fields.pop("level")).upper(),
        f"{fields.pop('logger')}:",
        fields.pop("message"),
    ]
    rest = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items()]
    return " ".join(map(str, start + rest))


_WRITERS = {"json": _json_line, "text": _text_line}
