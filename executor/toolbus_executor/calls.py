"""An authenticated caller, and one call of theirs on its way through the executor."""

import contextvars
import json
import math
import time
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Protocol

import orjson

from toolbus_schemas import topics
from toolbus_schemas.bus import Record
from toolbus_schemas.envelope import Claims, encode_base64
from toolbus_schemas.events import Outcome

from .seats import Seat
from .tools import Tool

if TYPE_CHECKING:
    from .tracing import Trace

DEFAULT_ROUNDS, DEFAULT_CALLS = 25, 200
# Each turn of another executor leaves a lock free for up to a pause, so short waits get none.
_STARVING_SECONDS = 0.5
# A request is stored as an array of these. The names would be a third of its bytes.
REQUEST_FIELDS = (
    *("issuer", "tenant", "user", "service", "session"),
    *("run", "step", "call_id", "sent_at"),
    *("tool", "version", "effect", "hash", "arguments", "resources"),
    *("key", "host_key", "idempotency_key", "terms"),
)


def short_hash(*parts: str) -> str:
    """20 characters that stand for these texts in a Redis key."""
    return encode_base64(blake2b(orjson.dumps(parts), digest_size=15).digest())


@lru_cache(4096)
def _hash_of(name: str) -> str:
    return short_hash(name)


@lru_cache(4096)
def spread_of(tenant: str) -> int:
    """Picks the tenant's shard of the ledger."""
    return int.from_bytes(blake2b(tenant.encode(), digest_size=2).digest())


class _Identity(Protocol):
    def __call__[T](self, value: T, /) -> T: ...


# One copy of a value that many envelopes hold.
_shared: _Identity = lru_cache(1024)(lambda value: value)


@lru_cache(4096)
def _grant(
    tenant: str,
    service: str,
    untrusted: bool,
    rounds: int | None,
    calls: int | None,
    session_calls: int | None,
) -> str:
    """What the ledger's script needs of an envelope and many envelopes share, as JSON."""
    grant: dict[str, Any] = {
        "tenant": _hash_of(tenant),
        "service": service,
        "rounds": DEFAULT_ROUNDS if rounds is None else rounds,
        "calls": DEFAULT_CALLS if calls is None else calls,
    }
    if session_calls is not None:
        grant["session_calls"] = session_calls
    if untrusted:
        grant["untrusted"] = True
    return orjson.dumps(grant).decode()


class Caller:
    """An opened envelope, with all that its calls would otherwise work out again. Thousands are cached."""

    __slots__ = (
        *("exp", "ext", "grant", "issuer", "key", "kind", "roles", "scope"),
        *("service", "session", "spread", "tenant", "tools", "topic", "untrusted", "user", "user_hash"),
    )

    def __init__(self, key: bytes, claims: Claims) -> None:
        self.key, self.exp, self.untrusted = key, claims.exp, claims.untrusted
        self.user, self.session, self.kind, self.ext = claims.sub, claims.sid, claims.kind, claims.ext
        self.issuer, self.tenant, self.service = _shared((claims.iss, claims.tenant, claims.service))
        self.roles, self.tools = _shared(frozenset(claims.roles)), _shared(claims.tools)
        self.topic = _shared(topics.results(claims.aud, claims.service))
        self.spread = spread_of(claims.tenant)
        # An operator revokes a session by the first part, without knowing its issuer.
        self.scope = short_hash(claims.tenant, claims.sid) + _hash_of(claims.iss)[:8]
        self.user_hash = short_hash(claims.tenant, claims.sub)
        budgets = (claims.max_rounds, claims.max_calls, claims.max_session_calls)
        self.grant = _grant(claims.tenant, claims.service, claims.untrusted, *budgets)

    def record_id(self, call_id: str) -> str:
        return f"{call_id}.{self.scope}"

    def view(self) -> str:
        """Stands for what a handler may shape its result by, and a renewal of the session may change."""
        claims = json.dumps(self.ext, sort_keys=True)
        return short_hash(self.user, self.service, claims, *sorted(self.roles))


@dataclass(slots=True)
class Terms:
    """What an approver is asked to agree to."""

    cause: str
    summary: str
    roles: list[str]
    by_requester: bool
    patience: int


@dataclass(slots=True, eq=False)
class Call:
    # From the record
    caller: Caller
    id: str
    run_id: str
    name: str
    reply_partition: int
    sent_at: int
    deadline: int
    step: str
    key: str
    host_key: bool
    keep: bool
    as_read: bool
    tool: Tool
    written: bytes = b""  # the arguments, until the gate has read them
    envelope: bytes = b""
    record: Record | None = None  # until it is answered
    weight: int = 1
    arrived: float = field(default_factory=time.perf_counter)
    # What one call's code sets in a context variable, no other call sees.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    # From the gate
    refusal: Outcome | None = None
    canonical: bytes = b""
    args: Any = None
    hash: str = ""
    resources: tuple[str, ...] = ()
    seat: Seat | None = None
    # From policy
    authorized: bool = False
    terms: Terms | None = None
    marks: str | None = None  # the state of its locks when the approval policy was asked
    # From the ledger
    owner: str = ""
    head: bytes = b""
    renewed: float = 0
    starves_at: float = math.inf  # counted from when it was first in a line, or its policy first asked
    # For the answer
    answered: tuple[str, str] | None = None
    trace_id: str = ""
    trace: Trace | None = None  # if it is sampled
    # The earlier call that this one is about, and, when this one takes its place, what it asked for.
    subject: str = ""
    resumed_in: str = ""  # the run that a resume was sent in
    original: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def record_id(self) -> str:
        return self.caller.record_id(self.id)

    @property
    def refusal_stands(self) -> bool:
        """Without the ledger. A write may have run already, and an untrusted mark has to be stored."""
        refusal = self.refusal
        return refusal is not None and not (self.tool.write or self.caller.untrusted or refusal.untrusted)

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at one write, and never shared between users."""
        if self.original:
            return str(self.original["idempotency_key"])
        if self.host_key:
            return short_hash(self._host_key(), self.hash)
        return short_hash(self.caller.scope, self.run_id, self.step or self.id, self.key, self.hash)

    @property
    def locks(self) -> list[str]:
        return [short_hash(self.caller.tenant, resource) for resource in self.resources]

    def fresh_args(self) -> Any:
        """Code that was given the arguments may have changed them."""
        return self.tool.arguments.value_of(self.canonical)

    def approval(self) -> tuple[str, str]:
        """The request that let this write start, and who approved it."""
        head = orjson.loads(self.head)
        return head.get("approval", ""), head.get("approver", "")

    def contend(self) -> None:
        self.starves_at = min(self.starves_at, time.monotonic() + _STARVING_SECONDS)

    def write_fields(self) -> dict[str, Any]:
        """What a write adds to its claim."""
        fields: dict[str, Any] = {"sent": self.sent_at, "key": self.key}
        if self.host_key:
            fields["host"] = fields["key"] = self._host_key()
        if self.resources:
            fields["locks"] = self.locks
        if time.monotonic() >= self.starves_at:
            fields["starving"] = True
        if self.resumed_in:
            fields["resumes"] = self.subject
        if self.marks is not None:
            fields["marks"] = self.marks
        if terms := self.terms:
            asked = (self.hash, self.tool.version, self.tool.defaults, terms.summary)
            fields["terms"] = short_hash(*asked, str(terms.by_requester), *terms.roles)
            fields["cause"], fields["patience"] = terms.cause, terms.patience
        return fields

    def request(self) -> bytes:
        """What the ledger keeps of a write until it has an outcome: for approvers, operators and resumes."""
        caller, tool = self.caller, self.tool
        return orjson.dumps(
            (
                *(caller.issuer, caller.tenant, caller.user, caller.service, caller.session),
                *(self.run_id, self.step, self.subject or self.id, self.sent_at),
                *(self.name, tool.version, tool.effect, self.hash, self.canonical.decode(), self.resources),
                *(self.key, self.host_key, self.idempotency_key, self.terms),
            )
        )

    def _host_key(self) -> str:
        caller = self.caller
        return short_hash(caller.issuer, caller.tenant, caller.user, caller.service, self.key)
