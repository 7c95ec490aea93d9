import json
import logging
import sys
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider

from toolbus_schemas.logs import configure_logging
from toolbus_schemas.redaction import Redactor

SECRET = "first-line-of-key\nsecond-line-of-key"
log = logging.getLogger("toolbus.test")


@pytest.fixture
def logged(capsys, monkeypatch):
    """Runs an action under toolbus's logging, and returns the lines it wrote."""

    def logged(action, format="json"):
        root = logging.getLogger()
        loggers = [root, *map(logging.getLogger, ["httpx", "httpcore", "aiokafka"])]
        levels = [logger.level for logger in loggers]
        with monkeypatch.context() as patch:
            patch.setattr(root, "handlers", [])
            patch.setattr(threading, "excepthook", threading.excepthook)
            patch.setattr(sys, "unraisablehook", sys.unraisablehook)
            try:
                configure_logging("Debug", format, Redactor([SECRET, "48151623"]).text)
                action()
            finally:
                logging.captureWarnings(False)
                for logger, level in zip(loggers, levels, strict=True):
                    logger.setLevel(level)
        return capsys.readouterr().err.splitlines()

    return logged


def fail_with(error):
    try:
        raise RuntimeError("outer") from error
    except RuntimeError:
        log.exception("failed")


def test_a_record_has_its_fields_and_trace(logged):
    extra = {"tool": "pay", "ms": 1.5, "partitions": [1, 2], "level": "mine", "ratio": float("nan")}
    with TracerProvider().get_tracer("test").start_as_current_span("call") as span:
        [line] = logged(lambda: log.info("ran %d", 3, extra=extra))
    record = json.loads(line)
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "level": "info",
        "logger": "toolbus.test",
        "message": "ran 3",
        "tool": "pay",
        "ms": 1.5,
        "partitions": [1, 2],
        "extra_level": "mine",
        "ratio": "nan",
        "trace_id": f"{span.get_span_context().trace_id:032x}",
        "span_id": f"{span.get_span_context().span_id:016x}",
    }


@pytest.mark.parametrize("format", ["json", "text"])
def test_users_text_stays_text(logged, format):
    text = 'a\n{"level":"error"}\x1b[2J\u202e\u2028\ud800'

    def action():
        log.info(text, extra={"user": text, text: [text]})
        fail_with(ValueError(text))

    lines = logged(action, format)
    assert [line.isprintable() for line in lines] == [True, True]


@pytest.mark.parametrize("format", ["json", "text"])
def test_secrets_are_redacted_everywhere_and_before_cutting(logged, format):
    def action():
        log.info("key %r", SECRET, extra={"headers": {"key": SECRET}, "pin": 48151623})
        log.info("x" * 1985 + SECRET)
        log.info("bad format %d", SECRET)
        fail_with(ExceptionGroup("group", [ValueError(SECRET)]))

    lines = logged(action, format)
    assert ["[redacted]" in line for line in lines] == [True] * 4
    for piece in ("first-line", "second-line", "48151623"):
        assert piece not in "".join(lines)


def test_a_huge_exception_gives_a_small_line(logged):
    [line] = logged(lambda: fail_with(ValueError("x" * 2_000_000)))
    exception = json.loads(line)["exception"]
    assert len(line) < 2000
    assert exception.startswith("RuntimeError: outer\n  at ")
    assert "in fail_with\nfrom ValueError: xxx" in exception


def test_libraries_do_not_log_urls_or_records(logged):
    def action():
        logging.getLogger("httpx").info("GET /?key=1")
        logging.getLogger("httpcore.http11").debug("headers")
        logging.getLogger("aiokafka.producer").debug("value")
        log.debug("mine")

    assert [json.loads(line)["message"] for line in logged(action)] == ["mine"]


@pytest.mark.parametrize(("level", "format"), [("loud", "json"), ("info", "xml")])
def test_bad_settings_are_named(level, format):
    with pytest.raises(ValueError, match=r'"(loud|xml)" is not a log'):
        configure_logging(level, format)


def test_what_a_thread_or_a_finalizer_raises_is_redacted(logged):
    class Leaky:
        def __del__(self):
            raise ConnectionError("key=48151623")

    def action():
        thread = threading.Thread(target=Leaky.__del__, args=[None])
        thread.start()
        thread.join()
        Leaky()

    raised = [json.loads(line)["exception"].splitlines()[0] for line in logged(action)]
    assert raised == ["ConnectionError: key=[redacted]"] * 2
