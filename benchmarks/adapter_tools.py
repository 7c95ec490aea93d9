"""The tools of benchmarks.adapters. A session's roles decide how many of them it sees."""

from pydantic import BaseModel

from toolbus import Toolbox

SIZES = (5, 500)
ANSWER = "Acme Ltd"

tools = Toolbox()


class Lookup(BaseModel):
    account: str


async def read(ctx, args: Lookup) -> str:
    """Read one account."""
    return ANSWER


def names(size):
    return [f"read_{number}" for number in range(size)]


for number, name in enumerate(names(max(SIZES))):
    role = f"up-to-{min(size for size in SIZES if number < size)}"
    tools.tool(name=name, effect="read", roles=[role])(read)
