import asyncio
import threading
import time

import pytest
import uvloop

from toolbus_executor.stalls import StallWatch


def run_watched(run, handler, main):
    async def watched():
        watch = StallWatch({handler.__code__: "export_report"}, threshold=0.02)
        watch.start()
        try:
            await main()
        finally:
            watch.stop()

    run(watched())
    for thread in threading.enumerate():
        if thread.name == "toolbus-stalls":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_blocking_handler_is_named_once_with_its_line(run, caplog):
    def block_until_warned():
        give_up = time.monotonic() + 30
        while not caplog.records and time.monotonic() < give_up:
            time.sleep(0.01)
        time.sleep(0.05)

    async def handler():
        block_until_warned()

    async def twice():
        await handler()
        await asyncio.sleep(0.01)
        await handler()

    run_watched(run, handler, twice)
    [record] = caplog.records
    assert (record.name, record.levelname, record.tool) == ("toolbus", "WARNING", "export_report")
    assert f"test_stalls.py:{handler.__code__.co_firstlineno + 1}," in record.getMessage()


def test_a_handler_in_a_thread_is_not_blamed_for_a_blocked_loop(caplog):
    release = threading.Event()

    def handler():
        release.wait(30)

    async def main():
        running = asyncio.get_running_loop().run_in_executor(None, handler)
        time.sleep(0.1)
        release.set()
        await running

    run_watched(uvloop.run, handler, main)
    assert caplog.records == []
