"""toolbus call"""

import math
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from toolbus.cli.failures import BAD_USAGE, FAILED, fail
from toolbus.cli.identity import HOW, Identity, described, identified
from toolbus.cli.inputs import read_text
from toolbus.cli.output import Json, json_text, note, show_one
from toolbus.cli.remote import ask
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS, MAX_ID_CHARS

if TYPE_CHECKING:
    from toolbus.client import Client
    from toolbus.results import Result
    from toolbus.sessions import Session

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_SESSION_SECONDS = 900
_FIELDS = (
    *("code", "effect", "value", "text", "message", "reason"),
    *("replayed", "retry_after", "call_id", "approval_id"),
)


@app.command(epilog=HOW)
@identified
def call(
    identity: Identity,
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="A name from `toolbus tools list`.")],
    arguments: Annotated[
        str, typer.Argument(metavar="ARGS | @FILE | -", help="A JSON object, a file with one, or stdin.")
    ] = "{}",
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Used again within 24 hours, it runs nothing.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            min=0.01, max=MAX_DEADLINE_SECONDS, metavar="SECONDS", help="Unset: twice the tool's, and 15 s."
        ),
    ] = None,
    wait: Annotated[
        int, typer.Option(min=0, max=80_000, metavar="SECONDS", help="Wait this long for an approver.")
    ] = 0,
    session_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with this session, say after an approval.")
    ] = None,
    run_id: Annotated[str | None, typer.Option(metavar="ID", help="Go on with this run of it.")] = None,
    as_json: Json = False,
) -> None:
    """Call a tool as an agent would, and print its value as JSON.

    Exits with 0 if the code is OK. Otherwise it exits with 1, and standard error says why.
    """
    for option, value in (("--idempotency-key", idempotency_key), ("--run-id", run_id)):
        if value is not None and not 0 < len(value) <= MAX_ID_CHARS:
            fail(f"{option} takes 1 to {MAX_ID_CHARS} characters.", BAD_USAGE)
    if arguments == "-" and identity.session_file == "-":
        fail("Standard input cannot hold both the arguments and the session.", BAD_USAGE)
    session = identity.session("agent", session_id=session_id, ttl=_SESSION_SECONDS + wait)
    if arguments == "-" or arguments.startswith("@"):
        arguments = read_text(arguments.removeprefix("@"))

    async def send(client: Client) -> tuple[str, Result]:
        run = client.run(session, id=run_id)
        result = await run.call(tool, arguments, idempotency_key=idempotency_key, timeout=timeout)
        if wait and result.code == "APPROVAL_REQUIRED":
            note(f"Waiting for a decision on {result.approval_id}")
            result = await run.resume(result.call_id, wait=wait, timeout=timeout)
        return run.id, result

    run_id, result = ask(session, send, slow=wait > 0)
    if as_json:
        show_one(
            {name: getattr(result, name) for name in _FIELDS} | {"session": session.id, "run": run_id}, True
        )
    elif result.ok:
        print(json_text(result.value, indent=2))
        if result.replayed:
            note("Not run again: this is the result of an earlier call.")
    else:
        note(f"{result.code}: {result.message} Effect: {result.effect}.")
        if advice := _advice(result, session, run_id):
            note(advice)
    if not result.ok:
        raise typer.Exit(FAILED)


def _advice(result: Result, session: Session, run_id: str) -> str:
    """The advice in `result.text` is for a model. This is for a person."""
    match result.code:
        case "FORBIDDEN" | "NOT_FOUND":
            return f"The call was made as {described(session)}."
        case "TOOL_NOT_ALLOWED":
            return "`toolbus tools list` shows what this session may call."
        case "APPROVAL_REQUIRED":
            return (
                f"Once {result.approval_id} is approved (`toolbus approvals`), make the same call with "
                f"--session-id {shlex.quote(session.id)} --run-id {shlex.quote(run_id)} . "
                "Or call with --wait SECONDS."
            )
        case "OUTCOME_UNKNOWN":
            return f"Check the backend before you call again. The call's id is {result.call_id}."
    return f"Try again in {math.ceil(result.retry_after)} s." if result.retry_after else ""
