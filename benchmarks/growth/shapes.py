"""The calls of the growth checks, and their arguments' models."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from benchmarks.workload import Call, Lookup, LookupArgs, record, text


class NoteArgs(LookupArgs):
    note: str


class SizedArgs(LookupArgs):
    size: int


class SleepArgs(BaseModel):
    seconds: float


class Address(BaseModel):
    street: str
    city: str
    country: str = Field(pattern="^[A-Z]{2}$")


class Delivery(BaseModel):
    speed: Literal["standard", "express"]
    to: Address


class Line(BaseModel):
    sku: str
    quantity: int = Field(ge=1)
    tags: list[str]
    delivery: Delivery


class OrderArgs(LookupArgs):
    lines: list[Line]


class Equals(BaseModel):
    op: Literal["eq"]
    value: int


class And(BaseModel):
    op: Literal["and"]
    of: list[And | Or | Equals]


class Or(BaseModel):
    op: Literal["or"]
    of: list[And | Or | Equals]


class FilterArgs(LookupArgs):
    where: And | Or | Equals


_ADDRESS = {"street": "Hauptstraße 5", "city": "Berlin", "country": "DE"}
_LINES = [
    {"sku": f"sku-{n}", "quantity": n, "tags": ["gift"], "delivery": {"speed": "express", "to": _ADDRESS}}
    for n in range(1, 6)
]


def _lookup(tool: str, number: int, **more: Any) -> Call:
    call = Lookup(tool)(number)
    return call._replace(arguments=call.arguments | more)


def nested(number: int) -> Call:
    return _lookup("quote_order", number, lines=_LINES)


def filtered(number: int) -> Call:
    where: dict[str, Any] = {"op": "eq", "value": 0}
    for level in range(10):
        where = {"op": ("and", "or")[level % 2], "of": [where, {"op": "eq", "value": level}]}
    return _lookup("filter_accounts", number, where=where)


def refused(number: int) -> Call:
    """A model's usual mistakes, in turn."""
    return (
        Call("lookup_account", {"accountId": f"ACCOUNT {number}"}, None, ("INVALID_ARGS",)),
        Call("lookup_account", {"accountId": f"acct_{number}", "tenantId": "x"}, None, ("INVALID_ARGS",)),
        Call("lookup_account", f'{{"accountId": "acct_{number}', None, ("INVALID_ARGS",)),
        Call("lookup_acount", {"accountId": f"acct_{number}"}, None, ("TOOL_NOT_ALLOWED",)),
        Call("lookup_salary", {"accountId": f"acct_{number}"}, None, ("FORBIDDEN",)),
    )[number % 5]


def needs_approval(number: int) -> Call:
    return Call("close_account", {"accountId": f"acct_{number}"}, None, ("APPROVAL_REQUIRED",))


@dataclass(frozen=True)
class AnyOf:
    tools: int

    def __call__(self, number: int) -> Call:
        return _lookup(f"lookup_{number % self.tools}", number)


@dataclass(frozen=True)
class LongArguments:
    size: int

    def __call__(self, number: int) -> Call:
        return _lookup("search_notes", number, note=text(self.size))


@dataclass(frozen=True)
class LongResult:
    size: int

    def __call__(self, number: int) -> Call:
        account_id = f"acct_{number}"
        return Call(
            "export_account", {"accountId": account_id, "size": self.size}, record(account_id, self.size)
        )


@dataclass(frozen=True)
class Sleep:
    tool: str
    seconds: float

    def __call__(self, number: int) -> Call:
        return Call(self.tool, {"seconds": self.seconds}, self.seconds)


@dataclass(frozen=True)
class Hang:
    tool: str

    def __call__(self, number: int) -> Call:
        return Call(self.tool, {"seconds": 3600}, None, ("TIMEOUT", "RATE_LIMITED"))
