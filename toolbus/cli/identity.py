"""Who a command acts as: a session that it was given, or one issued on the spot."""

import getpass
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolbus.cli.failures import BAD_USAGE, fail
from toolbus.cli.inputs import read_text
from toolbus.cli.output import moment

if TYPE_CHECKING:
    from toolbus.sessions import Session
    from toolbus_schemas.envelope import Kind

SERVICE = "shell"
_DEV = "dev"  # the issuer of `toolbus dev`


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Tenant = Annotated[
    str | None,
    _option(
        "--tenant", "NAME", 'Unset: TOOLBUS_TENANT, or "dev" under `toolbus dev`; an operator\'s is "*".'
    ),
]
User = Annotated[str | None, _option("--user", "NAME", "Unset: your login name.")]
Roles = Annotated[list[str] | None, _option("--role", "NAME", "Repeat it for each. Unset: TOOLBUS_ROLES.")]
Service = Annotated[str | None, _option("--service", "NAME", f'Unset: TOOLBUS_SERVICE, or "{SERVICE}".')]
SessionFile = Annotated[
    str | None, _option("--session-file", "PATH", "A file with the session, in place of TOOLBUS_SESSION.")
]

HOW = (
    "The session is --session-file or TOOLBUS_SESSION. Where TOOLBUS_ISSUER_KEYS is set, as under "
    "`toolbus dev`, one is issued on the spot for --tenant, --user and --role."
)


@dataclass(frozen=True)
class Identity:
    tenant: Tenant = None
    user: User = None
    roles: Roles = None
    service: Service = None
    session_file: SessionFile = None

    def session(self, kind: Kind, **more: Any) -> Session:
        """`more` is for `Issuer.issue`."""
        session = self.given() or self.issue(kind, **more)
        if more.get("session_id") not in (None, session.id):
            fail("--session-id is not the id of the session that is given. Leave one out.", BAD_USAGE)
        if session.kind != kind:
            fail(
                f"This needs an {kind}'s session, and this one is an {session.kind}'s. "
                f"Get one from `toolbus sessions issue --kind {kind}`.",
                BAD_USAGE,
            )
        if session.expires_at <= time.time():
            fail(f"The session expired at {moment(session.expires_at)}. Get a new one.", BAD_USAGE)
        return session

    def given(self) -> Session | None:
        """Options that describe a session outrank TOOLBUS_SESSION, as any option outranks a setting."""
        from toolbus.sessions import Session
        from toolbus_schemas.settings import ShellSettings

        asked = any(part is not None for part in (self.tenant, self.user, self.roles, self.service))
        if self.session_file is None:
            secret = None if asked else ShellSettings.load().session
            source, text = "TOOLBUS_SESSION", secret.get_secret_value() if secret else None
        elif asked:
            fail("--session-file says who is calling: leave out the options that issue a session.", BAD_USAGE)
        else:
            source, text = "--session-file", read_text(_not_a_session(self.session_file))
        try:
            return None if text is None else Session.loads(text)
        except ValueError:
            fail(f"{source} does not hold a whole session, as `toolbus sessions issue` prints it.", BAD_USAGE)

    def issue(self, kind: Kind, **more: Any) -> Session:
        from toolbus.sessions import InvalidClaim, Issuer
        from toolbus_schemas.envelope import ALL_TENANTS
        from toolbus_schemas.keys import KeyFile
        from toolbus_schemas.settings import ClientSettings, IssuerSettings, ShellSettings

        shell = ShellSettings.load()
        if IssuerSettings.given("issuer_keys") is None:
            fail(
                "Issuing a session needs TOOLBUS_ISSUER_KEYS, or `toolbus dev` running in this folder. "
                "Elsewhere, give TOOLBUS_SESSION or --session-file, and no --tenant, --user or --role.",
                BAD_USAGE,
            )
        keys = KeyFile(IssuerSettings.load().issuer_keys, "issuer").current()
        dev = keys.active("signing").issuer == _DEV
        usual_tenant = ALL_TENANTS if kind == "operator" else shell.tenant or (_DEV if dev else None)
        tenant = usual_tenant if self.tenant is None else self.tenant
        if tenant is None:
            fail("Say whose session it is: give --tenant, or set TOOLBUS_TENANT.", BAD_USAGE)
        # Nobody may approve their own request, and under `toolbus dev` one person plays both parts.
        usual_user = "approver" if dev and kind == "approver" else _login()
        try:
            return Issuer(keys=keys, fleet=shell.fleet).issue(
                tenant=tenant,
                user=usual_user if self.user is None else self.user,
                roles=self.roles or (shell.roles or "").replace(",", " ").split(),
                service=self.service or ClientSettings.given("service") or SERVICE,
                kind=kind,
                **more,
            )
        except InvalidClaim as error:
            keyword, _, problem = str(error).partition(":")
            fail(f"--{keyword.removesuffix('s').replace('_', '-')}:{problem}", BAD_USAGE)
        except ValueError as error:
            fail(error, BAD_USAGE)


def identified(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `Identity`, in place of its first parameter."""
    options = inspect.signature(Identity).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**given: Any) -> None:
        command(Identity(**{name: given.pop(name) for name in options}), **given)

    parameters = [*own, *options.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def described(session: Session) -> str:
    roles = f"the roles {', '.join(session.roles)}" if session.roles else "no --role"
    return f"{session.user} of the tenant {session.tenant}, with {roles}"


def _not_a_session(path: str) -> str:
    # An error would show the path.
    if path.startswith("tbs1."):
        fail("--session-file takes a file's path. The session itself goes into TOOLBUS_SESSION.", BAD_USAGE)
    return path


def _login() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user often has no name
        return SERVICE
