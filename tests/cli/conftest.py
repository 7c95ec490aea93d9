import pytest

from tests.cli.shell import shell  # noqa: F401
from tests.cli.shop import tools


@pytest.fixture
async def shop(fleet, shell):  # noqa: F811
    """The shell, beside an executor, with all three key files as under `toolbus dev`."""
    await fleet.worker(tools)
    shell.env = fleet.env | {"TOOLBUS_TENANT": "acme"}
    return shell
