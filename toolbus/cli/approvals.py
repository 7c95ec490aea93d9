"""toolbus approvals"""

from typing import Annotated

import typer

from toolbus.cli.identity import HOW, Identity, described, identified
from toolbus.cli.output import Json, cell, note, show, show_one
from toolbus.cli.remote import ask, conclude

app = typer.Typer(
    help="List, show, approve and deny requests. An approver needs the request's tenant and its roles.",
    epilog=HOW,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)

Id = Annotated[str, typer.Argument(metavar="ID", help="From `toolbus approvals list`.")]
_COLUMNS = ("id", "user", "tool", "summary", "arguments")


@app.command("list", epilog=HOW)
@identified
def list_requests(identity: Identity, as_json: Json = False) -> None:
    """List the requests that this approver may decide, oldest first."""
    session = identity.session("approver")
    requests = ask(session, lambda client: client.approvals(session).list())
    rows = [request.model_dump(mode="json") for request in requests]
    empty = f"Nothing waits for {described(session)}. An approver sees a request only with all its roles."
    show(rows, as_json, _COLUMNS, empty=cell(empty, 0))
    if not as_json and any(cell(row[name]) != cell(row[name], 0) for row in rows for name in _COLUMNS):
        note("Text that ends in … is cut. Read it whole with `toolbus approvals show ID` before you decide.")
    if not as_json and (doubted := [request.id for request in requests if request.may_have_run]):
        note(
            f"Redis has failed over, so these may have run already. Look in the backend: {' '.join(doubted)}"
        )


@app.command("show", epilog=HOW)
@identified
def show_request(identity: Identity, id: Id, as_json: Json = False) -> None:
    """Show one request, with its exact arguments. Control and invisible characters appear as escapes."""
    session = identity.session("approver")
    show_one(ask(session, lambda client: client.approvals(session).get(id)).model_dump(mode="json"), as_json)


@app.command(epilog=HOW)
@identified
def approve(
    identity: Identity,
    id: Id,
    reason: Annotated[str, typer.Option(help="For the audit log.", show_default=False)] = "",
    as_json: Json = False,
) -> None:
    """Approve a request. The first decision stands."""
    _decide(identity, id, True, reason, as_json)


@app.command(epilog=HOW)
@identified
def deny(
    identity: Identity,
    id: Id,
    reason: Annotated[str, typer.Option(help="The model reads it.", show_default=False)] = "",
    as_json: Json = False,
) -> None:
    """Deny a request. The first decision stands."""
    _decide(identity, id, False, reason, as_json)


def _decide(identity: Identity, id: str, approve: bool, reason: str, as_json: bool) -> None:
    session = identity.session("approver")
    result = ask(session, lambda client: client.approvals(session).decide(id, approve=approve, reason=reason))
    conclude(result, as_json, "Approved. It runs when the agent resumes it." if approve else "Denied.")
