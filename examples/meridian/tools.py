"""Meridian's tools. Serve them with `toolbus dev examples.meridian.tools:tools`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel, Field

from toolbus import Context, Toolbox, ToolError

from .database import Database


@asynccontextmanager
async def lifespan() -> AsyncIterator[Database]:
    with TemporaryDirectory() as folder:
        yield Database(Path(folder) / "meridian.db")


tools = Toolbox(lifespan=lifespan)


class LookupArgs(BaseModel):
    accountId: str = Field(pattern=r"^acct_[a-z0-9_]+$", max_length=64, description="Such as acct_eu_1.")


class Account(BaseModel):
    id: str
    name: str
    segment: str
    notes: list[str] = Field(max_length=5)
    version: int


@tools.tool(effect="read", roles=["account:read"], timeout=2, max_result_chars=2000, cache=30)
def lookup_account(ctx: Context[Database], args: LookupArgs) -> Account:
    """Read one account of the signed-in tenant, with its five latest notes."""
    row = ctx.state.account(ctx.tenant, args.accountId)
    if row is None:
        raise ToolError("NOT_FOUND", "No such account.")
    return Account(**row)


class ExpenseArgs(BaseModel):
    employee_id: str = Field(pattern=r"^emp_[0-9]+$", max_length=32, description="Such as emp_1.")
    month: str = Field(pattern=r"^[0-9]{4}-(0[1-9]|1[0-2])$", max_length=7, description="As YYYY-MM.")


class ExpenseTotal(BaseModel):
    employee_id: str
    month: str
    cents: int


def is_self_or_manager(ctx: Context[Database], args: ExpenseArgs) -> bool:
    return args.employee_id == ctx.user or ctx.state.manages(ctx.tenant, ctx.user, args.employee_id)


@tools.tool(effect="read", roles=["expense:read"], authorize=is_self_or_manager, audit_args=["employee_id"])
def get_expense_total(ctx: Context[Database], args: ExpenseArgs) -> ExpenseTotal:
    """Add up one employee's expenses for a month. Employees see their own, and managers their reports'."""
    cents = ctx.state.expenses(ctx.tenant, args.employee_id, args.month)
    return ExpenseTotal(employee_id=args.employee_id, month=args.month, cents=cents)
