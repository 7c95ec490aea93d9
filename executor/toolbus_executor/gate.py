"""The gate: every check that needs no I/O."""

import logging
from collections import OrderedDict
from collections.abc import Mapping
from hashlib import blake2b, sha256
from typing import Any

from toolbus_schemas import events
from toolbus_schemas.bus import Record
from toolbus_schemas.catalog import portable_name
from toolbus_schemas.envelope import open_envelope
from toolbus_schemas.events import Outcome
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS, MAX_ID_CHARS, times_of
from toolbus_schemas.keys import KeyFile, Keys

from .arguments import Arguments, InvalidArguments
from .calls import Call, Caller
from .context import Context, Surroundings
from .outcomes import outcome_for
from .projection import ANY_JSON
from .seats import weight_of
from .tools import Tool

log = logging.getLogger("toolbus")

_CACHE_BYTES = 11_000_000  # some 12,000 envelopes of the usual size
_MAX_SKEW_MS = 60_000
_MAX_DEADLINE_MS = MAX_DEADLINE_SECONDS * 1000

# Stands in for a name that this executor does not know. Another version of the fleet may know it as a write.
NO_TOOL = Tool(
    name="",
    description="",
    handler=lambda ctx, args: None,
    arguments=Arguments.from_schema({"type": "object"}),
    returns=ANY_JSON,
    effect="write",
)


def barred(caller: Caller, tool: Tool) -> str | None:
    """Why this session may not call this tool."""
    if tool is NO_TOOL:
        return "unknown_tool"
    if tool.kind not in (caller.kind, "any"):
        return "wrong_kind"
    if caller.tools is not None and not tool.builtin and tool.name not in caller.tools:
        return "not_in_session"
    if not tool.roles <= caller.roles:
        return "missing_role"
    return None


class Gate:
    def __init__(
        self, tools: Mapping[str, Tool], keys: KeyFile | Keys, fleet: str, surroundings: Surroundings
    ) -> None:
        self._tools, self._key_file, self._fleet, self._surroundings = tools, keys, fleet, surroundings
        self._by_portable_name = {
            portable_name(name): tool for name, tool in tools.items() if not tool.builtin
        }
        self._keys = keys.current()
        self._hasher = blake2b(key=self._keys.active("hash").jwk.raw_value, digest_size=16)
        self._callers: OrderedDict[bytes, tuple[Caller, int]] = OrderedDict()  # with their envelopes' sizes
        self._cached_bytes = 0

    def refresh_keys(self) -> None:
        keys = self._key_file.current()
        if keys is not self._keys:
            # An envelope that a retired key opened must not live on in the cache.
            self._keys, self._cached_bytes = keys, 0
            self._callers.clear()

    def authenticate(self, record: Record, now: float) -> Call:
        """The call, not checked yet. Raises `Rejected` if nobody can be held to it."""
        raw = record.value or b""
        clear = events.decode_call(raw)
        envelope, call_id = clear["envelope"], clear["call_id"]
        digest = sha256(envelope).digest()
        caller = (self._callers.get(digest) or self._open(envelope, digest, now))[0]
        (host_key, keep, as_read, key, step), arguments = events.open_call(raw, clear, caller.key)
        sent_at, deadline = times_of(call_id)  # sealed, like every clear field
        return Call(
            caller,
            call_id,
            clear["run_id"],
            clear["tool"][:MAX_ID_CHARS],
            clear["reply_partition"],
            sent_at,
            min(deadline, sent_at + _MAX_DEADLINE_MS),
            step,
            key,
            host_key,
            keep,
            as_read,
            NO_TOOL,
            arguments,
            envelope,
            record,
            weight_of(record),
        )

    def check(self, call: Call, now: float) -> None:
        """Find the call's tool, read its arguments, and give it its refusal if it has one."""
        tool = call.tool = self._tools.get(call.name) or self._renamed(call)
        reason = barred(call.caller, tool)
        # An expired or late write is still read, since its record may need its arguments.
        # So is a barred one: it may repeat a write that was made while it was allowed.
        if reason is None or (tool.write and reason in ("missing_role", "not_in_session")):
            call.refusal = self._read_arguments(call)
        call.written = b""
        if now >= call.caller.exp:
            call.refusal = outcome_for("session_expired")
        elif call.sent_at > now * 1000 + _MAX_SKEW_MS:
            call.refusal = outcome_for("clock_skew")
            call.deadline = int(now * 1000) + _MAX_SKEW_MS
        elif reason:
            call.refusal = outcome_for(reason)
        elif not call.refusal and now * 1000 >= call.deadline:
            call.refusal = outcome_for("deadline")

    def recall(
        self, call: Call, name: str, request: dict[str, Any] | None, arguments: str, now: float
    ) -> None:
        """Make `call` stand for an earlier one of its session, under today's checks."""
        call.name, call.original = name, request
        call.canonical, call.args, call.hash, call.authorized = b"", None, "", False
        call.as_read = False
        call.key, call.host_key = (request["key"], request["host_key"]) if request else (call.id, False)
        if request:
            call.run_id, call.step = request["run"], request["step"]
        call.written = arguments.encode()
        self.check(call, now)

    def _renamed(self, call: Call) -> Tool:
        """A client maps a provider's name back only while the tool is listed to it."""
        tool = self._by_portable_name.get(call.name, NO_TOOL)
        call.name = tool.name or call.name
        return tool

    def _read_arguments(self, call: Call) -> Outcome | None:
        tool = call.tool
        try:
            call.canonical, call.args = tool.arguments.read(call.written)
            if tool.resource:
                call.resources = tool.resource.of(Context(call, self._surroundings, 0), call.args)
                if tool.resource.by_function:
                    call.args = call.fresh_args()
        except InvalidArguments as error:
            # A tool that is unavailable may not have its real schema.
            return (
                outcome_for("tool_unavailable")
                if tool.unavailable
                else outcome_for("invalid_args", str(error))
            )
        except BaseException:  # this runs in the worker's own task
            log.exception("A validator or the resource function of %s raised.", tool.name)
            return outcome_for("tool_code_failed")
        hasher = self._hasher.copy()
        hasher.update(b"%b %b" % (tool.name.encode(), call.canonical))
        call.hash = hasher.hexdigest()
        if tool.write and call.as_read:
            return outcome_for("tool_changed")  # a client that heard nothing would say that nothing happened
        if tool.write and not call.key:
            return outcome_for("key_required")
        return outcome_for("tool_unavailable") if tool.unavailable else None

    def _open(self, envelope: bytes, digest: bytes, now: float) -> tuple[Caller, int]:
        self.refresh_keys()
        claims, key = open_envelope(envelope, self._keys, self._fleet, now)
        entry = self._callers[digest] = Caller(key, claims), len(envelope)
        self._cached_bytes += len(envelope)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._callers.popitem(last=False)[1][1]
        return entry
