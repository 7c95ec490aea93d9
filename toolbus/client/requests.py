"""Putting a call together, and making built-in calls."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import SchemaSerializer, core_schema, to_jsonable_python

from toolbus.results import Refused, Result
from toolbus.sessions import Session
from toolbus_schemas.catalog import Builtin
from toolbus_schemas.events import MAX_ARGUMENT_BYTES, Placement, encode_body
from toolbus_schemas.ids import MAX_DEADLINE_SECONDS, new_call_id

from .transport import Flight, Transport

Arguments = Mapping[str, Any] | str | bytes | None

BUILTIN_SECONDS = 30
_MOST_DIGITS = 100
_SEQUENCES = (list, tuple, set, frozenset)
_AS_PYTHON = SchemaSerializer(core_schema.any_schema()).to_python
_TOO_DEEP = b'{"":' * 40 + b"0" + b"}" * 40


def encode_arguments(arguments: Arguments) -> bytes:
    """Nothing that a model writes is repaired or refused here: the executor does that, and audits it."""
    if not isinstance(arguments, str | bytes):
        try:
            arguments = _to_json(arguments)
        except RecursionError:
            return _TOO_DEEP
    if isinstance(arguments, str):
        arguments = arguments[: MAX_ARGUMENT_BYTES + 1].encode("utf-8", "backslashreplace")
    return arguments[: MAX_ARGUMENT_BYTES + 1]  # one byte over the limit is enough to be refused


def _to_json(arguments: object) -> str:
    try:
        text = _encode(arguments)
    except TypeError:  # json hands no key to `_plain`
        text = _encode(to_jsonable_python(arguments, fallback=_plain))
    if "***" in text:  # as pydantic writes a secret
        _refuse_secrets(_AS_PYTHON(arguments, fallback=lambda value: value))
    return text


def _plain(value: object) -> object:
    """pydantic alone would write a model's NaN as null, and 100 as 1E+2."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator):
        raise TypeError  # left unread for the second try, which would find it empty
    if isinstance(value, Decimal) and abs(value.adjusted()) < _MOST_DIGITS:
        return f"{value:f}"
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    return to_jsonable_python(value)


def _refuse_secrets(value: object) -> None:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise TypeError(f"An argument is a {type(value).__name__}. To send it, pass its get_secret_value().")
    held = value.values() if isinstance(value, Mapping) else value if isinstance(value, _SEQUENCES) else ()
    for part in held:
        _refuse_secrets(part)


_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_plain
).encode


def new_flight(
    transport: Transport,
    session: Session,
    run_id: str,
    tool: str,
    arguments: bytes,
    seconds: float,
    reads: bool,
    placement: Placement = (False, False, False, "0", ""),
) -> Flight:
    transport.require_own_loop()
    if not 0 < seconds <= MAX_DEADLINE_SECONDS:
        raise ValueError(f"timeout must be above 0 and at most {MAX_DEADLINE_SECONDS} seconds.")
    now = int(transport.clock() * 1000)
    deadline = now + int(seconds * 1000)
    return Flight(
        new_call_id(now, deadline, session._tag),
        deadline,
        run_id,
        tool,
        encode_body(placement, arguments),
        reads,
        transport.loop.create_future(),
    )


async def ask(
    transport: Transport,
    session: Session,
    name: Builtin,
    arguments: Mapping[str, Any],
    *,
    run_id: str = "-",
    seconds: float = BUILTIN_SECONDS,
    reads: bool = True,
) -> Result:
    flight = new_flight(transport, session, run_id, name.value, encode_arguments(arguments), seconds, reads)
    transport.send(flight, session)
    return Result(flight.call_id, await flight.outcome)


def value_of(result: Result) -> Any:
    if not result.ok:
        raise Refused(result)
    return result.value


async def list_all(transport: Transport, session: Session, name: Builtin) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    cursor = ""
    while True:
        page = value_of(await ask(transport, session, name, {"cursor": cursor}))
        items += page["items"]
        if not (cursor := page["cursor"]):
            return items
