"""python -m examples.agent [QUESTION]

The model is scripted unless OPENAI_API_KEY is set. Meridian's tools run in this process unless there is a
fleet: TOOLBUS_KAFKA names one, or `toolbus dev examples.meridian.tools:tools` is running in this folder.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from toolbus import Client, Issuer, Run

from .loop import answer, openai_model, scripted_model

QUESTION = "What do we know about acct_eu_1 and acct_us_1?"
USER: dict[str, Any] = {"tenant": "meridian-eu", "user": "emp_1", "roles": ["account:read"]}


@asynccontextmanager
async def new_run() -> AsyncIterator[Run]:
    if os.environ.get("TOOLBUS_KAFKA") or Path(".toolbus/env").exists():
        print("The tools run on the fleet.", file=sys.stderr)
        session = Issuer().issue(service="example", **USER)  # in production, your middleware does this
        async with Client("example") as client:
            yield client.run(session)
    else:
        from examples.meridian.tools import tools
        from toolbus.testing import Harness

        async with Harness(tools) as harness:
            yield harness.run(**USER)


async def main() -> None:
    model = openai_model if os.environ.get("OPENAI_API_KEY") else scripted_model
    async with new_run() as run:
        text = await answer(run, model, " ".join(sys.argv[1:]) or QUESTION)
    # A model's text could hold terminal escapes.
    print("".join(character for character in text if character.isprintable() or character == "\n"))


if __name__ == "__main__":
    asyncio.run(main())
