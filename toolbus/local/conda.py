"""Install conda-forge packages: `python conda.py PREFIX SPEC...`.

It runs as a process of its own, so that a download can be interrupted and needs no event loop of the caller.
"""

import asyncio
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def create(prefix: Path, specs: list[str]) -> None:
    # Inside the prefix, so that an interrupted download is thrown away with it.
    downloads = prefix / "downloads"
    gateway = Gateway(cache_dir=downloads)
    records = await solve(["conda-forge"], specs, gateway, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, cache_dir=downloads, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), sys.argv[2:]))
