import pytest
from agents import set_tracing_disabled

from tests.frameworks.shop import Shop
from toolbus.testing import Harness


@pytest.fixture(autouse=True)
def no_trace_export(monkeypatch):
    set_tracing_disabled(True)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
async def shop():
    shop = Shop()
    async with Harness(shop.tools) as shop.harness, shop.stack:
        yield shop
