from itertools import count

from pydantic import BaseModel, Field

from toolbus import Approval, Rate, Toolbox

tools = Toolbox()
_receipts = count(1)


class Note(BaseModel):
    text: str = Field("", max_length=500, description="Any text.")


class Loose(BaseModel):
    query: str


@tools.tool(effect="read", roles=[])
async def whoami(ctx, args: Note):
    """Say who is calling."""
    return {"tenant": ctx.tenant, "user": ctx.user, "text": args.text}


@tools.tool(effect="read", roles=["staff"], hosts=["search.example.com"], rate=Rate(10, per=60))
async def search(ctx, args: Loose):
    return []


@tools.tool(effect="read", roles=["hourly"], rate=Rate(1, per=3600))
async def once_an_hour(ctx, args: Note):
    """Read something dear."""
    return 1


@tools.tool(effect="write", roles=[])
async def book(ctx, args: Note):
    """Book something."""
    if args.text == "break":
        raise ConnectionError
    return next(_receipts)


@tools.tool(effect="irreversible", roles=[], approval=Approval(roles=["boss"]))
async def pay(ctx, args: Note):
    """Pay someone."""
    return {"paid": args.text}
