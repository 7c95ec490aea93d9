"""toolbus switches"""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from toolbus.cli.failures import BAD_USAGE, fail
from toolbus.cli.identity import HOW, Identity, identified
from toolbus.cli.output import Json, cell, moment, show
from toolbus.cli.remote import ask, conclude

if TYPE_CHECKING:
    from toolbus.client import Client
    from toolbus.client.desks import SwitchKind
    from toolbus.results import Result

app = typer.Typer(
    help="Disable tools, services or all writes; revoke sessions and users. A switch holds for the whole "
    'fleet and through restarts. Disabling needs an operator of the tenant "*".',
    epilog=HOW,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


class Part(StrEnum):
    tool = "tool"
    service = "service"
    writes = "writes"


class Caller(StrEnum):
    session = "session"
    user = "user"


What = Annotated[Part, typer.Argument(help="A tool, an agent service, or all writes.", case_sensitive=False)]
Name = Annotated[str, typer.Argument(metavar="NAME", help="Of the tool or service.", show_default=False)]
Who = Annotated[Caller, typer.Argument(help="One session, or all of a user's.", case_sensitive=False)]
Id = Annotated[str, typer.Argument(metavar="ID", help="The session's id, or the user.")]
Of = Annotated[
    str, typer.Option(metavar="TENANT", help="Their tenant, if not the operator's.", show_default=False)
]
Reason = Annotated[str, typer.Option(help="For the list and the audit log.", show_default=False)]


@app.command("list", epilog=HOW)
@identified
def list_switches(identity: Identity, as_json: Json = False) -> None:
    """List what is disabled or revoked."""
    session = identity.session("operator")
    switches = ask(session, lambda client: client.operator(session).switches())
    rows = switches if as_json else [switch | {"since": moment(switch["at"])} for switch in switches]
    columns = ("kind", "name", "tenant", "since", "by", "reason")
    show(rows, as_json, columns, empty="Nothing is disabled or revoked.", limit=0)


@app.command(epilog=HOW)
@identified
def disable(
    identity: Identity, what: What, name: Name = "", reason: Reason = "", as_json: Json = False
) -> None:
    """Answer new calls with TOOL_DISABLED. Those that are running go on."""
    conclude(_set(identity, what.value, name, "", reason, off=True), as_json, "Disabled.")


@app.command(epilog=HOW)
@identified
def enable(
    identity: Identity, what: What, name: Name = "", reason: Reason = "", as_json: Json = False
) -> None:
    """Undo `disable`. Exits with 1 if there is no such switch."""
    conclude(_set(identity, what.value, name, "", reason, off=False), as_json, "Enabled.")


@app.command(epilog=HOW)
@identified
def revoke(
    identity: Identity, who: Who, id: Id, of: Of = "", reason: Reason = "", as_json: Json = False
) -> None:
    """Answer their new calls with UNAUTHENTICATED. Renewing the session does not help them."""
    conclude(_set(identity, who.value, id, of, reason, off=True), as_json, "Revoked.")


@app.command(epilog=HOW)
@identified
def restore(
    identity: Identity, who: Who, id: Id, of: Of = "", reason: Reason = "", as_json: Json = False
) -> None:
    """Undo `revoke`. Exits with 1 if there is no such switch."""
    conclude(_set(identity, who.value, id, of, reason, off=False), as_json, "Restored.")


def _set(identity: Identity, kind: SwitchKind, name: str, of: str, reason: str, off: bool) -> Result:
    from toolbus_schemas.envelope import ALL_TENANTS

    if bool(name) == (kind == "writes"):
        fail("`writes` takes no name." if name else f"Name the {kind}.", BAD_USAGE)
    session = identity.session("operator")
    personal = kind in tuple(Caller)
    tenant = (of or session.tenant) if personal else ALL_TENANTS
    if personal and tenant == ALL_TENANTS:
        fail(f"Say which tenant the {kind} belongs to, with --of TENANT.", BAD_USAGE)

    async def change(client: Client) -> Result | None:
        operator = client.operator(session)
        if off:
            return await operator.disable(kind, name, tenant=of, reason=reason)
        # Undoing a misspelt name would look like success, and leave the real switch in force.
        listed = [(s["kind"], s["name"], s["tenant"]) for s in await operator.switches()]
        if (kind, name, tenant) not in listed:
            return None
        return await operator.enable(kind, name, tenant=of, reason=reason)

    return ask(session, change) or fail(
        cell(f"There is no switch for {f'{kind} {name}'.strip()}. See `toolbus switches list`.", 0)
    )
