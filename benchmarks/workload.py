"""The calls that are sent, and the work behind them. Every system runs these same functions."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

USUAL_BYTES = 400
LARGE_BYTES = 7500
_SENTENCE = "Renewal call went well; asked for a quote covering two more regions. "


class LookupArgs(BaseModel, extra="forbid"):
    accountId: str = Field(pattern=r"^acct_[a-z0-9_]+$", max_length=64)


class Account(BaseModel):
    id: str
    name: str
    segment: str
    notes: list[str]
    version: int


@cache
def text(size: int) -> str:
    return (_SENTENCE * (size // len(_SENTENCE) + 1))[:size]


def record(account_id: str, size: int = USUAL_BYTES) -> dict[str, Any]:
    """An account of about `size` bytes as JSON."""
    notes = [text((size - 115) // 5)] * 5
    return {"id": account_id, "name": "Acme GmbH", "segment": "enterprise", "notes": notes, "version": 7}


async def lookup_account(args: LookupArgs) -> Account:
    return Account(**record(args.accountId))


async def lookup_history(args: LookupArgs) -> Account:
    return Account(**record(args.accountId, LARGE_BYTES))


class Call(NamedTuple):
    tool: str
    arguments: Any
    value: Any  # what must come back
    codes: tuple[str, ...] = ("OK",)

    def check(self, code: str, value: Any, why: object = "") -> None:
        if code not in self.codes or value != self.value:
            wanted = f"{' or '.join(self.codes)} {self.value!r:.200}"
            raise AssertionError(f"{self.tool} should give {wanted}, but gave {code} {value or why!r:.200}")


# From a number that is never used twice, the call to make.
Shape = Callable[[int], Call]


@dataclass(frozen=True)
class Lookup:
    tool: str = "lookup_account"
    size: int = USUAL_BYTES

    def __call__(self, number: int) -> Call:
        account_id = f"acct_{number}"
        return Call(self.tool, {"accountId": account_id}, record(account_id, self.size))


def collect_rarely() -> None:
    """What `toolbus run` does for itself. The peers' servers and every client get the same."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
