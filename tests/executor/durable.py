"""A toolbox for `toolbus run`, which notes its starts in the folder EFFECTS and waits there for a go."""

import asyncio
import os
from pathlib import Path

from tests.executor.shop import Args
from toolbus import Toolbox

tools = Toolbox()


async def handler(ctx, args: Args):
    folder = Path(os.environ["EFFECTS"])
    with (folder / "starts").open("a") as starts:
        starts.write(f"{args.n} {ctx.idempotency_key}\n")
    while args.n and not (folder / "go").exists():
        await asyncio.sleep(0.02)
    return args.n


tools.tool(name="look", effect="read", roles=[], timeout=600)(handler)
tools.tool(name="pay", effect="write", roles=[], timeout=600, resource="x:{n}")(handler)
tools.tool(name="put", effect="write", roles=[], timeout=600, idempotent=True)(handler)
tools.tool(name="book", effect="write", roles=[], timeout=600, reconcile=lambda ctx, args: "found")(handler)
