"""A real round trip: a built-in call passes Kafka, an executor's gate, Redis and the audit log."""

import time

from toolbus.client import Client
from toolbus.client.requests import ask
from toolbus.results import Result
from toolbus.sessions import Session
from toolbus_schemas.bus import BusError
from toolbus_schemas.catalog import Builtin

from .checks import Check, clock_check, skew

_NAME = "round trip"
_SECONDS = 10
_CLOCKS = "Keep this machine and the executors in time with NTP."
_REMEDIES = {
    "no_answer": "Start an executor with `toolbus run`, with this TOOLBUS_FLEET and TOOLBUS_KAFKA. If one "
    "is running, see its log, and run `toolbus doctor` with its settings.",
    "deadline": f"The executors lag, or their clock is ahead. {_CLOCKS}",
    "clock_skew": _CLOCKS,
    "session_expired": f"Get a new one. If it is new: {_CLOCKS}",
    "kafka_refused": "",  # its message has the remedy
    "no_ledger": "The executors cannot use Redis: run `toolbus doctor` with their settings.",
}
_KEYS = "Give the issuer and the executors the same TOOLBUS_FLEET, key files from one folder, and NTP."


async def check_trip(session: Session | None, kafka: Check) -> list[Check]:
    if session is None:
        return [Check("skipped", _NAME, "It needs TOOLBUS_SESSION, --session-file or TOOLBUS_ISSUER_KEYS.")]
    if kafka.status != "ok":
        return [Check("skipped", _NAME, "It needs Kafka.")]
    try:
        async with Client(session.service) as client:
            asked = time.time()
            result = await ask(client._open_for(session), session, Builtin.TOOLS, {}, seconds=_SECONDS)
            answered = time.time()
    except BusError as error:
        return [Check("failed", _NAME, str(error))]
    if not result.ok:
        return [Check("failed", _NAME, f"{result.message} {_remedy(result)}".strip())]
    return [
        Check("ok", _NAME, f"An executor answered in {(answered - asked) * 1000:.0f} ms."),
        clock_check("executor clock", "That executor's", skew(result.value["time"], asked, answered)),
    ]


def _remedy(result: Result) -> str:
    hinted = "It may be that" in result.message
    return _KEYS if hinted else _REMEDIES.get(result.reason, "See the executors' log.")
