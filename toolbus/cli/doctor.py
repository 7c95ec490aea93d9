"""toolbus doctor"""

from contextlib import suppress
from dataclasses import asdict, replace

import typer

from toolbus.cli.failures import BAD_USAGE, FAILED, fail
from toolbus.cli.identity import Identity, Service, SessionFile
from toolbus.cli.output import Json, show, show_one

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def doctor(service: Service = None, session_file: SessionFile = None, as_json: Json = False) -> None:
    """Check settings, keys, Kafka, topics, Redis, clocks and a round trip, and say how to mend each failure.

    It checks what the TOOLBUS_* settings here allow, and says what it skipped. The round trip lists the
    tools, with --session-file, TOOLBUS_SESSION or the issuer's keys; no tool runs.
    Exits with 0 if nothing failed, 1 if a check failed, and 2 if a setting is wrong or none is set.
    """
    import asyncio

    from toolbus.doctor import Roles, examine
    from toolbus_schemas.keys import KeysError

    roles = Roles.load(service)
    identity = Identity(service=service, session_file=session_file)
    session = (identity if roles.issuer or session_file else Identity()).given()
    if session is None and roles.issuer:
        with suppress(KeysError):  # a check reports it
            session = replace(identity, tenant="toolbus-doctor").issue("agent")
    checks = asyncio.run(examine(roles, session))
    if all(check.status == "skipped" for check in checks):
        fail("There is nothing to check: set TOOLBUS_KAFKA, or run `toolbus dev` in this folder.", BAD_USAGE)
    rows = [asdict(check) for check in checks]
    healthy = all(check.status != "failed" for check in checks)
    if as_json:
        show_one({"ok": healthy, "checks": rows}, True)
    else:
        show(rows, False, ("status", "check", "detail"), limit=0)
    if not healthy:
        raise typer.Exit(FAILED)
