"""Writes settings.md and codes.md from the code. Run `python -m docs.generate` in the repository's root."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic.fields import FieldInfo

from toolbus.mcp.settings import McpSettings
from toolbus_consumers.settings import SinkSettings
from toolbus_executor.outcomes import REASONS, outcome_for
from toolbus_schemas import settings
from toolbus_schemas.codes import ADVICE, Code

HERE = Path(__file__).parent
NOTICE = "<!-- Written by `python -m docs.generate`. Change the code, not this file. -->"

# A setting is listed under the first of these that has it.
SECTIONS: dict[str, type[settings.Settings]] = {
    "Every role": settings.FleetSettings,
    "Issuer": settings.IssuerSettings,
    "Kafka: agent services, executors and auditors": settings.KafkaSettings,
    "Agent service": settings.ClientSettings,
    "Probes and metrics: executors and forwarders": settings.roles.WatchedSettings,
    "Executor": settings.ExecutorSettings,
    "Auditor": settings.AuditSettings,
    "Audit sinks": SinkSettings,
    "Command line": settings.ShellSettings,
    "MCP server": McpSettings,
}

SETTINGS = """\
# Settings

Each role reads only its own settings. The first of these sources that has a setting wins:

1. an argument, such as `Client(kafka=...)`, or a command's option;
2. the environment;
3. a file in the folder that `TOOLBUS_SECRETS_DIR` names, such as `kafka-password`.
   Where the setting is a path, such as `executor-keys` or `kafka-ca-file`, that file is the one it points to;
4. the file of `NAME=value` lines that `TOOLBUS_ENV_FILE` names, or else `.toolbus/env` from `toolbus dev`.

An empty value counts as unset. A `TOOLBUS_*` name that is no setting is an error, which suggests the
nearest one. `TOOLBUS_SECRET_<NAME>` holds a tool's secret. Traces and metrics are exported as the standard
`OTEL_*` variables say."""

CODES = """\
# Codes

Errors are results, never exceptions. `result.code` says what happened, `result.effect` whether a write took
place (`none`, `applied` or `unknown`), and `result.reason` why. `result.text`, which the model reads, is the
code, the message and the advice. Where the effect is `applied` or there is a time to wait,
the advice says that instead."""

REASONS_INTRO = """\
## Reasons

These are the outcomes that an executor itself gives. The audit log shows the same reason and decision.
A tool's own errors carry the message that it raised."""


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, []):
        return ""
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"


def settings_parts() -> Iterator[str]:
    yield SETTINGS
    listed: set[str] = set()
    for title, role in SECTIONS.items():
        own = {name: field for name, field in role.model_fields.items() if name not in listed}
        listed |= own.keys()
        rows = [(f"`{role.variable(name)}`", default(f), f.description or "") for name, f in own.items()]
        yield f"## {title}"
        yield table(("Setting", "Default", "Meaning"), rows)


def codes_parts() -> Iterator[str]:
    yield CODES
    yield table(("Code", "Advice to the model"), [(f"`{code}`", ADVICE[code]) for code in Code])
    yield REASONS_INTRO
    outcomes = sorted(map(outcome_for, REASONS), key=lambda outcome: list(Code).index(Code(outcome.code)))
    rows = [(f"`{o.code}`", f"`{o.reason}`", o.decision, o.message or "(names the cause)") for o in outcomes]
    yield table(("Code", "Reason", "Decision", "Message"), rows)


def pages() -> dict[Path, str]:
    parts = {"settings.md": settings_parts(), "codes.md": codes_parts()}
    return {HERE / name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
