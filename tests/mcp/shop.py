"""A toolbox with one tool of each kind, which notes what ran."""

import asyncio

from pydantic import BaseModel

from toolbus import Approval, Toolbox, ToolError


class Seat(BaseModel):
    seat: str
    window: bool = False
    meal: str | None = "fish"


class Shop:
    def __init__(self):
        self.ran, self.open = [], asyncio.Event()
        self.open.set()
        tools = self.tools = Toolbox()

        def add(name, **options):
            async def handler(ctx, args: Seat):
                if args.seat == "taken":
                    raise ToolError("PRECONDITION_FAILED", "That seat is taken.")
                self.ran.append(name)
                await self.open.wait()
                return {"user": ctx.user, "number": len(self.ran)}

            tools.tool(name=name, description=f"{name} a seat.", **{"roles": [], **options})(handler)

        add("look", effect="read")
        add("browse", effect="read", untrusted=True)
        add("audit", effect="read", roles=["admin"])
        add("book", effect="write")
        add("cancel", effect="write", idempotent=True)
        add("mail", effect="external", approval=None, repeatable=True)
        add("pay", effect="irreversible", approval=Approval(roles=["supervisor"]))


SEAT = {"seat": "1A"}


def about(result):
    return result.meta["toolbus/result"]
