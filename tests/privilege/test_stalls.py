import asyncio
import threading
import time
from functools import partial

import pytest
import uvloop
from pydantic import BaseModel

from toolbus import Toolbox
from toolbus.testing import Harness
from toolbus_executor import worker
from toolbus_executor.stalls import StallWatch


class Nothing(BaseModel):
    pass


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.setattr(worker, "StallWatch", partial(StallWatch, threshold=0.02))
    yield
    for thread in threading.enumerate():
        if thread.name == "toolbus-stalls":
            thread.join(30)
            assert not thread.is_alive()


def warnings(caplog):
    return [record for record in caplog.records if getattr(record, "tool", "") == "export_report"]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_blocking_handler_is_named_once(run, caplog):
    tools = Toolbox()

    @tools.tool(effect="read", roles=["staff"], timeout=60)
    async def export_report(ctx, args: Nothing) -> str:
        """Export the report."""
        give_up = time.monotonic() + 30
        while not warnings(caplog) and time.monotonic() < give_up:
            time.sleep(0.01)
        time.sleep(0.1)
        return "done"

    async def twice():
        async with Harness(tools) as h:
            for _ in range(2):
                assert (await h.run(roles=["staff"]).call("export_report", {})).ok

    run(twice())
    [record] = warnings(caplog)
    assert (record.name, record.levelname) == ("toolbus", "WARNING")
    assert "export_report has blocked the event loop" in record.getMessage()


async def test_a_handler_in_a_thread_is_not_blamed_for_a_blocked_loop(caplog):
    tools, began, release = Toolbox(), threading.Event(), threading.Event()

    @tools.tool(effect="read", roles=["staff"], timeout=60)
    def export_report(ctx, args: Nothing) -> str:
        """Export the report."""
        began.set()
        release.wait(30)
        return "done"

    async with Harness(tools) as h:
        calling = asyncio.ensure_future(h.run(roles=["staff"]).call("export_report", {}))
        await asyncio.to_thread(began.wait, 30)
        # From here on, since a slow machine may stand still while the thread is being started.
        await asyncio.sleep(0.05)
        caplog.clear()
        time.sleep(0.2)
        assert warnings(caplog) == []
        release.set()
        assert (await calling).ok
