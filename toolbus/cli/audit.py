"""`toolbus audit`: forward, verify and search the audit log."""

import os
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from toolbus.cli.failures import BAD_USAGE, FAILED, fail
from toolbus.cli.output import say

if TYPE_CHECKING:
    from toolbus_consumers.findings import Finding
    from toolbus_consumers.search import Query
    from toolbus_consumers.verifier import Report
    from toolbus_schemas.audit import AuditEvent

app = typer.Typer(
    help="Forward, verify and search the audit log. Needs only the auditor's public keys.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


class SinkName(StrEnum):
    splunk = "splunk"
    elasticsearch = "elasticsearch"
    opensearch = "opensearch"
    syslog = "syslog"
    file = "file"
    stdout = "stdout"


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant.")]
User = Annotated[str | None, typer.Option(help="Only this user.")]
Run = Annotated[str | None, typer.Option(help="Only this run.")]
Tool = Annotated[str | None, typer.Option(help="Only this tool.")]
Code = Annotated[str | None, typer.Option(help="Only this result code, such as FORBIDDEN.")]
Call = Annotated[str | None, typer.Option(help="Only this call id, and later calls about it.")]
Since = Annotated[str | None, typer.Option(help="From this age (90s, 15m, 2h, 7d) or ISO time (UTC).")]


@app.command()
def forward(
    sink: Annotated[SinkName, typer.Argument(help="Where the events go.", case_sensitive=False)],
    name: Annotated[
        str | None,
        typer.Option(
            help="Names the consumer group; unset, the sink does. A new name starts from the oldest."
        ),
    ] = None,
    url: Annotated[str | None, typer.Option(help="In place of TOOLBUS_SINK_URL.")] = None,
    folder: Annotated[Path | None, typer.Option(help="In place of TOOLBUS_SINK_FOLDER.")] = None,
    form: Annotated[str | None, typer.Option("--format", help="In place of TOOLBUS_SINK_FORMAT.")] = None,
) -> None:
    """Verify the audit log and ship it to a sink, until interrupted.

    The TOOLBUS_SINK_* settings say where the sink is. Only what it has accepted is committed. Exits with 1
    if the sink rejects the credentials, the index or the certificate. With TOOLBUS_HTTP_PORT, it serves
    /livez, /readyz and /metrics.
    """
    import asyncio
    import signal
    from contextlib import ExitStack

    import uvloop

    from toolbus.endpoints import Watched, endpoints
    from toolbus_consumers.forwarder import Forwarder
    from toolbus_consumers.parked import Parked
    from toolbus_consumers.settings import SinkSettings
    from toolbus_consumers.sinks import SinkError
    from toolbus_consumers.sinks.choice import make_sink
    from toolbus_schemas import topics
    from toolbus_schemas.logs import configure_logging
    from toolbus_schemas.settings import AuditSettings

    if name is not None and not topics.NAME.fullmatch(name):
        fail(f"--name: use {topics.NAME_RULE}.", BAD_USAGE)
    settings = AuditSettings.load()
    own = SinkSettings.load(sink_url=url, sink_folder=folder, sink_format=form)
    group = topics.audit_group(settings.fleet, name or sink)
    configure_logging("info", "text" if sys.stderr.isatty() else "json")

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        parked = Parked(own.sink_parked_folder, group)
        forwarder = Forwarder(settings, group, make_sink(sink, own, settings.fleet), parked)
        with ExitStack() as stack:
            if settings.http_port is not None:
                health = forwarder.health
                watched = Watched(health.not_live, health.not_ready, health.families)
                stack.enter_context(endpoints(watched, settings.http_host, settings.http_port))
            await forwarder.run(stop)

    try:
        uvloop.run(run())
    except SinkError as error:
        fail(error)


@app.command()
def verify(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Files of the file sink, or its folder, in any order.", exists=True),
    ] = None,
    keys: Annotated[Path | None, typer.Option(help="The key file, in place of TOOLBUS_AUDITOR_KEYS.")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="The files must hold each chain's start.")] = False,
    as_json: Json = False,
) -> None:
    """Check the audit topic, or exported files, for tampering.

    Names each event that was altered, forged, removed or reordered, and says how far each chain is proven.
    Exits with 1 if anything is wrong.
    """
    import sqlite3
    from dataclasses import asdict

    from toolbus_consumers.ocsf import line

    try:
        report = _verify_files(files, keys, whole) if files else _verify_topic(keys)
    except sqlite3.OperationalError as error:
        fail(f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room.", BAD_USAGE)
    if report.ok and not report.chains:
        fail(
            f"There is no audit batch in {'these files' if files else 'the topic'}, so nothing is proven.",
            BAD_USAGE,
        )
    if as_json:
        print(line({"ok": report.ok, **asdict(report)}).decode())
    else:
        _print_report(report)
    if not report.ok:
        raise typer.Exit(FAILED)


def _verify_files(paths: list[Path], keys: Path | None, whole: bool) -> Report:
    from toolbus_consumers.files import verify_files
    from toolbus_consumers.settings import FileAuditSettings
    from toolbus_schemas.keys import KeyFile

    key_file = KeyFile(FileAuditSettings.load(auditor_keys=keys).auditor_keys, "auditor")
    try:
        files, skipped = _audit_files(paths)
        report = verify_files(files, key_file, whole)
    except OSError as error:
        fail(f"Cannot read {error.filename}: {error.strerror}.", BAD_USAGE)
    report.notes.extend(f"{file} is not a .jsonl file, and was not read." for file in skipped)
    return report


def _audit_files(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files to verify, and the others that lie among them."""
    files: list[Path] = []
    skipped: list[Path] = []
    for path in paths:
        inside = _files_in(path) if path.is_dir() else []
        logs = [file for file in inside if file.suffix.lower() == ".jsonl"] if path.is_dir() else [path]
        if not logs:
            fail(f"There is no .jsonl file in {path}.", BAD_USAGE)
        if packed := next((file for file in (path, *inside) if file.suffix.lower() == ".gz"), None):
            fail(f"{packed} is compressed. Unpack it first.", BAD_USAGE)
        files += logs
        skipped += sorted({*inside} - {*logs})
    return files, skipped


def _files_in(folder: Path) -> list[Path]:
    """Unlike `rglob`, it follows links, and passes over no folder that it cannot read."""

    def unreadable(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
        else:
            seen.add(real)
            files += [Path(parent, name) for name in names]
    return files


def _verify_topic(keys: Path | None) -> Report:
    import uvloop

    from toolbus_consumers.verifier import verify_topic
    from toolbus_schemas.settings import AuditSettings

    return uvloop.run(verify_topic(AuditSettings.load(auditor_keys=keys)))


def _print_report(report: Report) -> None:
    from toolbus_consumers.search import iso
    from toolbus_schemas.text import visible

    lines = [f"chain {c.chain} of {c.fleet}, to {iso(c.signed_until)}: {c}" for c in report.chains]
    lines += [f"note: {note}" for note in report.notes]
    lines += map(str, report.findings)
    if unlisted := report.finding_count - len(report.findings):
        lines.append(f"... and {unlisted} more")
    verdict = "OK" if report.ok else f"FAILED, {report.finding_count} finding(s)"
    lines.append(f"{verdict}: {report.events} genuine event(s) in {len(report.chains)} chain(s).")
    lines.append("A chain that was removed whole would not show: compare the chains with an earlier report.")
    say("\n".join(visible(line, 0) for line in lines))


@app.command()
def search(
    tenant: Tenant = None,
    user: User = None,
    run: Run = None,
    tool: Tool = None,
    code: Code = None,
    call: Call = None,
    since: Since = None,
    until: Annotated[str | None, typer.Option(help="Up to this age or time.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many, the latest.")] = 1000,
    as_json: Json = False,
) -> None:
    """List the genuine events that match, oldest first.

    With --run, they are shown as a timeline. With --json, each is one line. Exits with 1 if a record
    could not be verified.
    """
    import uvloop

    from toolbus_consumers.search import HEADINGS, latest, matching, row, table, timeline
    from toolbus_schemas.settings import AuditSettings

    query = _query(call, since, until, tenant=tenant, user=user, run=run, tool=tool, code=code)
    damaged = False

    def note(finding: Finding) -> None:
        nonlocal damaged
        damaged = True
        _warn(finding)

    events, count = uvloop.run(latest(matching(AuditSettings.load(), query, note), limit))
    if not events:
        print("No event matches.", file=sys.stderr)
    elif as_json:
        print(*map(_json, events), sep="\n")
    else:
        say("\n".join(timeline(events) if run else table([HEADINGS, *map(row, events)])))
    if count > limit:
        print(f"These are the latest {limit} of {count}. Raise --limit for more.", file=sys.stderr)
    if damaged:
        fail("Some records could not be verified, so matches may be missing.")


@app.command()
def tail(
    tenant: Tenant = None,
    user: User = None,
    run: Run = None,
    tool: Tool = None,
    code: Code = None,
    call: Call = None,
    since: Since = "1m",
    as_json: Json = False,
) -> None:
    """Print genuine events as they arrive, until interrupted."""
    from contextlib import aclosing, suppress

    import uvloop

    from toolbus_consumers.search import HEADINGS, matching, row, table
    from toolbus_schemas.settings import AuditSettings

    query = _query(call, since, None, tenant=tenant, user=user, run=run, tool=tool, code=code)
    settings = AuditSettings.load()
    widths = (24, 12, 12, 16, 22, 19, 7, 38, 0)

    async def follow() -> None:
        async with aclosing(matching(settings, query, _warn, follow=True)) as found:
            async for events in found:
                lines = map(_json, events) if as_json else table(map(row, events), widths)
                say("\n".join(lines))
                sys.stdout.flush()

    if not as_json:
        print(*table([HEADINGS], widths), flush=True)
    with suppress(KeyboardInterrupt):
        uvloop.run(follow())


def _query(call: str | None, since: str | None, until: str | None, **fields: str | None) -> Query:
    from toolbus_consumers.search import Query
    from toolbus_schemas.codes import Code as Codes

    wanted = {name: value for name, value in fields.items() if value is not None}
    if "code" in wanted:
        wanted["code"] = wanted["code"].upper()
        if wanted["code"] not in Codes.__members__:
            fail(f"--code is one of {', '.join(Codes)}.", BAD_USAGE)
    start, end = moment(since), moment(until)
    if start is not None and end is not None and start > end:
        fail("--since is later than --until. As ages, that is --since 2h --until 1h.", BAD_USAGE)
    # The id of an approval request or an unknown write starts with its call's.
    return Query(wanted, call and call.partition(".")[0], start, end)


def moment(text: str | None) -> float | None:
    """The value of --since or --until."""
    from toolbus_consumers.search import parse_time

    try:
        return parse_time(text, time.time()) if text else None
    except ValueError as error:
        fail(error, BAD_USAGE)


def _json(event: AuditEvent) -> str:
    from toolbus_consumers.ocsf import line
    from toolbus_schemas.audit import event_id

    return line({"id": event_id(event), **event}).decode()


def _warn(finding: Finding) -> None:
    print(f"toolbus: {finding}", file=sys.stderr)
