"""No plain function waits behind another."""

import asyncio
import random
import threading

from toolbus_executor.threads import Threads


async def test_jobs_that_block_all_get_a_thread_among_quick_ones():
    threads, chance = Threads(), random.Random(0)
    for _ in range(20):
        together = threading.Barrier(40, timeout=60)
        jobs = chance.sample([together.wait, lambda: -1], counts=[40, 200], k=240)
        futures = []
        for job in jobs:
            futures.append(threads.run(None, job))
            if chance.random() < 0.1:
                await asyncio.sleep(0)
        assert sorted(await asyncio.gather(*futures)) == [-1] * 200 + [*range(40)]
    threads.close()


async def test_a_job_waits_for_a_free_thread_if_the_system_allows_no_more(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    threads, started, go = Threads(), threading.Event(), threading.Event()
    first = threads.run(None, lambda: (started.set(), go.wait(60))[1])
    assert started.wait(60)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        second = threads.run(None, int, "2")
    go.set()

    assert [await first, await second, await threads.run(None, int, "3")] == [True, 2, 3]
    threads.close()


async def test_closing_ends_idle_threads_and_lets_a_busy_one_finish():
    threads, go = Threads(), threading.Event()
    busy = threads.run(None, lambda: (go.wait(60), threading.current_thread())[1])
    idle = await threads.run(None, threading.current_thread)
    threads.close()
    go.set()

    for thread in (idle, await busy):
        thread.join(60)
        assert not thread.is_alive()


async def test_no_job_is_lost_to_a_thread_that_is_just_retiring(monkeypatch):
    monkeypatch.setattr("toolbus_executor.threads._IDLE_SECONDS", 0.0001)
    threads = Threads()
    for number in range(2000):
        assert await threads.run(None, int, number) == number

    last = await threads.run(None, threading.current_thread)
    last.join(60)
    assert not last.is_alive()


async def test_a_jobs_own_thread_is_no_daemon():
    threads = Threads()
    assert not (await threads.run(None, threading.Thread)).daemon
    threads.close()
