"""The toolbox of the growth checks: the usual one, and more. BENCH_TOOLS adds that many look-ups."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from pydantic import create_model

from benchmarks import workload
from benchmarks.growth.shapes import FilterArgs, NoteArgs, OrderArgs, SizedArgs, SleepArgs
from benchmarks.tools import tools as tools
from benchmarks.workload import Account, LookupArgs, record
from toolbus import Approval, Context

MOST_ASLEEP = "most-asleep"  # a file in the executor's folder

_READ: dict[str, Any] = {"effect": "read", "roles": ["account:read"]}
_asleep = _most_asleep = _noted = 0


def add_lookup(name: str, model: type[LookupArgs], **options: Any) -> None:
    async def handler(ctx: Context[None], args: LookupArgs) -> Account:
        """Read one account."""
        return await workload.lookup_account(args)

    handler.__annotations__["args"] = model
    tools.tool(name=name, **_READ | options)(handler)


add_lookup("search_notes", NoteArgs)
add_lookup("quote_order", OrderArgs)
add_lookup("filter_accounts", FilterArgs)
add_lookup("lookup_salary", LookupArgs, roles=["payroll"])
add_lookup("close_account", LookupArgs, effect="irreversible", approval=Approval(roles=["supervisor"]))
for _number in range(int(os.environ.get("BENCH_TOOLS", 0))):
    add_lookup(f"lookup_{_number}", create_model(f"Args{_number}", __base__=LookupArgs))


@tools.tool(**_READ, max_result_chars=200_000)
async def export_account(ctx: Context[None], args: SizedArgs) -> Account:
    """Read one account with notes of any length."""
    return Account(**record(args.accountId, args.size))


@tools.tool(effect="write", roles=["account:write"], resource=lambda _: "ledger")
async def post_entry(ctx: Context[None], args: LookupArgs) -> Account:
    """Hold the tenant's one ledger for a tenth of a second."""
    await asyncio.sleep(0.1)
    return await workload.lookup_account(args)


@tools.tool(**_READ)
def lookup_plain(ctx: Context[None], args: LookupArgs) -> Account:
    """Read one account, in a thread."""
    return Account(**record(args.accountId))


@tools.tool(**_READ)
def score_account(ctx: Context[None], args: LookupArgs) -> Account:
    """Read one account after some milliseconds of arithmetic."""
    sum(number * number for number in range(100_000))
    return Account(**record(args.accountId))


@tools.tool(**_READ)
async def sleep_async(ctx: Context[None], args: SleepArgs) -> float:
    """Wait, and note the most calls that waited at once."""
    global _asleep, _most_asleep, _noted
    _asleep += 1
    _most_asleep = max(_most_asleep, _asleep)
    try:
        await asyncio.sleep(args.seconds)
    finally:
        _asleep -= 1
    if _noted < _most_asleep:
        _noted = _most_asleep
        Path(MOST_ASLEEP).write_text(str(_noted))
    return args.seconds


@tools.tool(**_READ)
def sleep_plain(ctx: Context[None], args: SleepArgs) -> float:
    """Wait, in a thread."""
    time.sleep(args.seconds)
    return args.seconds
