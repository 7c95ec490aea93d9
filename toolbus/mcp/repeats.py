"""Telling a resent write from a deliberate repeat, with nothing remembered here.

A resend is the same call under a new request id, so a write's idempotency key is made from the session, tool
and arguments. Whoever is told that the write was not run again gets a ticket, and the same call with that
ticket has a new key. A model cannot make a ticket up, so it repeats only a write that it saw happen.
"""

import json
import os
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from toolbus.client.encoding import encode_arguments
from toolbus.sessions import Session
from toolbus_executor.arguments import Arguments, InvalidArguments
from toolbus_schemas.catalog import ToolInfo

TICKET = "toolbus_repeat"
TICKET_SCHEMA = {
    "type": "string",
    "description": "Leave this out, unless an earlier result gave you a value for it.",
}
_NONCE_CHARS = 8


class Sameness:
    """What makes two calls of one session the same."""

    def __init__(self, session: Session, tool: str, arguments: dict[str, Any]) -> None:
        same = json.dumps([session.tenant, session.user, session.id, tool, _plain(arguments)], sort_keys=True)
        self._digest = blake2b(same.encode()).digest()

    def key(self, ticket: object) -> str:
        """Anything but a ticket for this very call counts as no ticket."""
        genuine = (
            isinstance(ticket, str) and ticket.isascii() and ticket == self._ticket(ticket[:_NONCE_CHARS])
        )
        return f"mcp-{self._sign(f'key {ticket}' if genuine else 'key', 20)}"

    def notice(self) -> str:
        ticket = self._ticket(os.urandom(_NONCE_CHARS // 2).hex())
        return (
            "Not run again: this is the result of the same call, made earlier, and things may have changed "
            f'since. Only if the user wants it done once more, call it again and add "{TICKET}": "{ticket}".'
        )

    def _ticket(self, nonce: str) -> str:
        return nonce + self._sign(f"ticket {nonce}", 4)

    def _sign(self, text: str, size: int) -> str:
        return blake2b(text.encode(), key=self._digest, digest_size=size).hexdigest()


def has_null(value: Any) -> bool:
    held = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(has_null, held))


def as_read(tool: ToolInfo, arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls that the executor takes for absent. Any other may clear a field."""
    raw = encode_arguments(arguments)
    for for_model in (True, False):  # the catalog does not say which it is
        with suppress(InvalidArguments, ValueError):
            arguments = Arguments.from_schema(tool.schema, for_model=for_model).read(raw)[1]
            break
    return arguments


def _plain(value: Any) -> Any:
    """The executor reads 5.0 as 5."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
