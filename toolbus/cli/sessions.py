"""toolbus sessions"""

from enum import StrEnum
from typing import Annotated

import typer

from toolbus.cli.failures import BAD_USAGE, fail
from toolbus.cli.identity import Identity, Roles, Service, SessionFile, Tenant, User
from toolbus.cli.output import Json, moment, show_one

app = typer.Typer(
    help="Issue a session from the shell, or see what one says.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


class Kind(StrEnum):
    agent = "agent"
    approver = "approver"
    operator = "operator"


@app.command()
def issue(
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
    service: Service = None,
    kind: Annotated[Kind, typer.Option(help="What it may do.", case_sensitive=False)] = Kind.agent,
    ttl: Annotated[int, typer.Option(min=1, max=86_400, metavar="SECONDS", help="How long it lasts.")] = 900,
    tools: Annotated[
        list[str] | None, typer.Option("--tool", metavar="NAME", help="Allow only these. Repeat it for each.")
    ] = None,
    untrusted: Annotated[bool, typer.Option("--untrusted", help="Every write needs approval.")] = False,
    session_id: Annotated[str | None, typer.Option(metavar="ID", help="Renew this session.")] = None,
    as_json: Json = False,
) -> None:
    """Print a session, for TOOLBUS_SESSION, --session-file or `toolbus mcp`. Needs TOOLBUS_ISSUER_KEYS.

    It is a secret: whoever holds it acts as its user until it expires.

    export TOOLBUS_SESSION=$(toolbus sessions issue --tenant acme --role support)
    """
    session = Identity(tenant, user, roles, service).issue(
        kind.value, ttl=ttl, tools=tools or None, untrusted=untrusted, session_id=session_id
    )
    if as_json:
        show_one({"session": session.dumps(), "id": session.id, "expires": moment(session.expires_at)}, True)
    else:
        print(session.dumps())


@app.command()
def show(session_file: SessionFile = None, as_json: Json = False) -> None:
    """Print what TOOLBUS_SESSION says of itself, without its key. Only an executor verifies it."""
    session = Identity(session_file=session_file).given()
    if session is None:
        fail("There is no session: set TOOLBUS_SESSION, or give --session-file.", BAD_USAGE)
    fields = {name: getattr(session, name) for name in ("id", "kind", "tenant", "user", "service")}
    show_one(fields | {"roles": list(session.roles), "expires": moment(session.expires_at)}, as_json)
