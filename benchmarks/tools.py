"""The toolbox of the comparison with the peers."""

from benchmarks import workload
from benchmarks.workload import Account, LookupArgs
from toolbus import Context, Toolbox

tools = Toolbox()


@tools.tool(effect="read", roles=["account:read"])
async def lookup_account(ctx: Context[None], args: LookupArgs) -> Account:
    """Read one account."""
    return await workload.lookup_account(args)


@tools.tool(effect="read", roles=["account:read"])
async def lookup_history(ctx: Context[None], args: LookupArgs) -> Account:
    """Read one account with its long notes."""
    return await workload.lookup_history(args)


@tools.tool(effect="write", roles=["account:write"], resource="account:{accountId}")
async def update_account(ctx: Context[None], args: LookupArgs) -> Account:
    """Change one account."""
    return await workload.lookup_account(args)
