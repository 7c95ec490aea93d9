"""A registered tool, and the checks that registration makes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, Required, TypedDict, get_args

import orjson
from pydantic_core import to_json

from toolbus_schemas.catalog import TOOL_NAME, ToolInfo
from toolbus_schemas.codes import ToolEffect
from toolbus_schemas.envelope import Kind
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS

from .arguments import Arguments
from .hosts import check_hosts
from .options import Approval, Predicate, Rate, check_function, is_async, names, rates, seconds
from .projection import Projection
from .resources import Resource, Resources
from .secrets import check_secret_names

MAX_RESULT_CHARS = 200_000  # at four bytes each, it still fits a Kafka record
_IDENTITY = re.compile(r"(tenant|user|role)(s|ids?|names?)?")
_WRITES_ONLY = ("approval", "resource", "idempotent", "repeatable", "reconcile", "allow_untrusted")


class ToolOptions(TypedDict, total=False):
    """docs/tools.md describes each."""

    effect: Required[ToolEffect]
    roles: Required[Sequence[str]]
    timeout: float
    max_result_chars: int
    cache: float
    authorize: Predicate | None
    approval: Approval | None
    resource: Resource | None
    idempotent: bool
    repeatable: bool
    reconcile: Callable[[Any, Any], Any] | None
    rate: Rate | Sequence[Rate]
    concurrency: int | None
    untrusted: bool
    allow_untrusted: bool
    hosts: Sequence[str]
    secrets: Sequence[str]
    audit_args: Sequence[str]
    version: str | int


@dataclass(kw_only=True, eq=False)
class Tool:
    name: str
    description: str
    handler: Callable[[Any, Any], Any]
    arguments: Arguments
    returns: Projection
    effect: ToolEffect
    roles: frozenset[str] = frozenset()
    timeout: float = 30
    max_result_chars: int = 8000
    cache: float = 0
    authorize: Predicate | None = None
    approval: Approval | None = None
    resource: Resources | None = None
    idempotent: bool = False
    repeatable: bool = False
    reconcile: Callable[[Any, Any], Any] | None = None
    rate: tuple[Rate, ...] = ()
    concurrency: int | None = None
    untrusted: bool = False
    allow_untrusted: bool = False
    hosts: Sequence[str] = ()
    secrets: Sequence[str] = ()
    audit_args: Sequence[str] = ()
    version: str = ""
    fleet_rate: tuple[Rate, ...] = ()
    builtin: bool = False
    kind: Kind | Literal["any"] = "agent"
    unavailable: bool = False  # may be set while the executor runs
    write: bool = field(init=False)
    plain: bool = field(init=False)
    threaded: bool = field(init=False)

    def __post_init__(self) -> None:
        self.write = self.effect != "read" and not self.builtin
        self.plain = not is_async(self.handler)
        approval = (self.approval.when, self.approval.summary) if self.approval else ()
        code = (self.handler, self.authorize, self.reconcile, *approval)
        self.threaded = any(callable(part) and not is_async(part) for part in code)

    @cached_property
    def rules(self) -> str:
        """What the ledger's script needs to know of the tool, as JSON. Lua takes a missing key as false."""
        rules = {
            "write": self.write,
            "builtin": self.builtin,
            "cache": int(self.cache * 1000),
            "idempotent": self.idempotent,
            "repeatable": self.repeatable,
            "approval": self.approval is not None,
            "untrusted": self.untrusted,
            "trusting": self.allow_untrusted,
            "rates": [r.rule(self.name) for r in self.rate] + [r.rule("*") for r in self.fleet_rate],
        }
        return orjson.dumps({"name": self.name} | {key: on for key, on in rules.items() if on}).decode()

    @cached_property
    def listing(self) -> bytes:
        """Its entry in the catalog."""
        shared = ("name", "description", "effect", "timeout", "version", "idempotent", "untrusted")
        return to_json(ToolInfo(schema=self.arguments.schema, **{key: getattr(self, key) for key in shared}))

    @cached_property
    def defaults(self) -> str:
        """What runs depends on them, though no arguments show them."""
        return " ".join(self.arguments.defaults())

    @cached_property
    def listing_digest(self) -> bytes:
        return sha256(self.listing).digest()


def checked(name: str, arguments: Arguments, options: ToolOptions) -> dict[str, Any]:
    """The options as `Tool` takes them. Raises ValueError for one that is wrong, or contradicts another."""
    if not TOOL_NAME.fullmatch(name):
        raise ValueError("A name has 1 to 128 letters, digits, '.', '-' or '_'.")
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        raise ValueError(
            f"{min(unknown)} is not an option. There are: {', '.join(ToolOptions.__annotations__)}."
        )
    for required in ("effect", "roles"):
        if required not in options:
            raise ValueError(f"State {required}=; it has no default.")
    _check_effect(options)
    _check_types(options)

    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    given["roles"] = frozenset(names("roles", options["roles"]))
    for option in given.keys() & {"hosts", "secrets", "audit_args"}:
        given[option] = names(option, given[option])
    for option in given.keys() & ({"timeout", "cache"} if given.get("cache") else {"timeout"}):
        given[option] = seconds(option, given[option], MAX_DEADLINE_SECONDS)
    given["rate"] = rates(given.get("rate", ()))
    given["version"] = str(given.get("version", ""))
    check_hosts(given.get("hosts", ()))
    check_secret_names(given.get("secrets", ()))
    arguments.require_fields("audit_args", given.get("audit_args", ()))
    if "resource" in given:
        given["resource"] = Resources(given["resource"], arguments)
    read_again = any(map(given.get, ("idempotent", "reconcile", "approval", "authorize")))
    read_again |= callable(options.get("resource"))
    if options["effect"] != "read" and read_again and arguments.change_when_read_again():
        raise ValueError(
            "An argument's default_factory gives a new value each time, so a hook or a second attempt would "
            "see another call. Make the value in the handler, say from ctx.idempotency_key."
        )

    if "authorize" not in given:
        for argument in arguments.names():
            if _IDENTITY.fullmatch(re.sub(r"[\W_]", "", argument).lower()):
                raise ValueError(
                    f"The model would choose the argument {argument}. "
                    "Take identity from ctx, or add authorize= to check it."
                )
    return given


def _check_effect(options: ToolOptions) -> None:
    effect = options["effect"]
    if effect not in get_args(ToolEffect):
        raise ValueError(f"effect must be one of {', '.join(get_args(ToolEffect))}, not {effect!r}.")
    if effect in ("external", "irreversible") and "approval" not in options:
        raise ValueError(f"An {effect} tool must state approval=, even as None.")
    for option in _WRITES_ONLY if effect == "read" else ("cache",):
        if options.get(option):
            raise ValueError(f"{option}= contradicts effect={effect!r}.")


def _check_types(options: ToolOptions) -> None:
    for hook in ("authorize", "reconcile"):
        if options.get(hook) is not None:
            check_function(hook, options.get(hook), "ctx", "args")
    for flag in ("idempotent", "repeatable", "untrusted", "allow_untrusted"):
        if not isinstance(options.get(flag, False), bool):
            raise ValueError(f"{flag} must be True or False.")
    if not isinstance(options.get("approval"), Approval | None):
        raise ValueError("approval must be an Approval, or None.")
    for option, most in (("max_result_chars", MAX_RESULT_CHARS), ("concurrency", 1_000_000)):
        value = options.get(option)
        if value is not None and not (isinstance(value, int) and 0 < value <= most):
            raise ValueError(f"{option} must be a whole number from 1 to {most}.")
