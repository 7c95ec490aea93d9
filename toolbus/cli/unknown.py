"""toolbus unknown"""

from enum import StrEnum
from typing import Annotated

import typer

from toolbus.cli.identity import HOW, Identity, identified
from toolbus.cli.output import Json, moment, show
from toolbus.cli.remote import ask, conclude

app = typer.Typer(
    help='List and settle writes whose outcome is unknown. An operator of the tenant "*" sees all tenants.',
    epilog=HOW,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


class Effect(StrEnum):
    applied = "applied"
    none = "none"


@app.command("list", epilog=HOW)
@identified
def list_unknown(identity: Identity, as_json: Json = False) -> None:
    """List the unsettled writes, oldest first. --json has whole arguments and idempotency keys."""
    session = identity.session("operator")
    writes = ask(session, lambda client: client.operator(session).unknown())
    rows = writes if as_json else [write | {"sent": moment(write["sent_at"] / 1000)} for write in writes]
    columns = ("id", "sent", "tenant", "user", "tool", "cause", "arguments")
    show(rows, as_json, columns, empty="No outcome is unknown.")


@app.command(epilog=HOW)
@identified
def settle(
    identity: Identity,
    id: Annotated[str, typer.Argument(metavar="ID", help="From `toolbus unknown list`, or the call's id.")],
    effect: Annotated[
        Effect, typer.Argument(help="Whether the backend shows the write.", case_sensitive=False)
    ],
    reason: Annotated[str, typer.Option(help="For the audit log.", show_default=False)] = "",
    as_json: Json = False,
) -> None:
    """Record whether a write happened. Look in the backend first: after "none" it can run again."""
    session = identity.session("operator")
    result = ask(
        session, lambda client: client.operator(session).settle(id, effect=effect.value, reason=reason)
    )
    conclude(result, as_json, f"Settled as {effect}.")
