"""A model's recorded calls from tau-bench's airline conversations, and stub tools that give their results."""

from functools import cache, partial
from typing import Any

import orjson

from benchmarks.rig import ROOT
from benchmarks.workload import Call
from toolbus import Toolbox, ToolError

DATA = ROOT.parent / "shared/data/tau-airline-trajectories/gpt-4o-airline.json"

_WRITES = ("book_", "cancel_", "update_", "send_")
_TYPES = {str: "string", int: "number", float: "number", bool: "boolean"}


def _key(tool: str, arguments: Any) -> tuple[str, bytes]:
    return tool, orjson.dumps(arguments, option=orjson.OPT_SORT_KEYS)


@cache
def recorded() -> list[Call]:
    """The stubs have no state, so the same call always gets the first result that it ever got."""
    calls = []
    first: dict[tuple[str, bytes], Call] = {}
    for conversation in orjson.loads(DATA.read_bytes()):
        messages = conversation["traj"]
        asked = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
        answers = [message["content"] for message in messages if message["role"] == "tool"]
        for function, answer in zip(asked, answers, strict=True):
            call = Call(function["name"], function["arguments"], answer)
            if answer.startswith("Error"):
                call = call._replace(value=None, codes=("PRECONDITION_FAILED",))
            elif answer.startswith(("{", "[")):
                call = call._replace(value=orjson.loads(answer))
            calls.append(first.setdefault(_key(call.tool, orjson.loads(call.arguments)), call))
    return calls


def replay(number: int) -> Call:
    return recorded()[number % len(recorded())]


def _schema(values: list[Any]) -> dict[str, Any]:
    """The recording has no schemas, so this gives one that fits all the values seen."""
    if not values:
        return {}
    if isinstance(values[0], list):
        return {"type": "array", "items": _schema([item for value in values for item in value])}
    if isinstance(values[0], dict):
        names = sorted({name for value in values for name in value})
        fields = {name: _schema([value[name] for value in values if name in value]) for name in names}
        return {"type": "object", "properties": fields}
    return {"type": sorted({_TYPES[type(value)] for value in values})}


async def _allowed(ctx: Any, args: Any) -> bool:
    return True


def _toolbox() -> Toolbox:
    toolbox = Toolbox()
    known = {_key(call.tool, orjson.loads(call.arguments)): call for call in recorded()}

    async def answer(tool: str, ctx: Any, args: dict[str, Any]) -> Any:
        call = known[_key(tool, args)]
        if call.value is None:
            raise ToolError(call.codes[0], "The airline refused that.")
        return call.value

    for name in sorted({tool for tool, _ in known}):
        toolbox.add(
            name,
            description=name.replace("_", " "),
            schema=_schema([orjson.loads(arguments) for tool, arguments in known if tool == name]),
            handler=partial(answer, name),
            effect="write" if name.startswith(_WRITES) else "read",
            roles=["account:read"],
            authorize=_allowed,
        )
    return toolbox


tools = _toolbox() if DATA.exists() else Toolbox()
