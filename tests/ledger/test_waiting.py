"""Whose turn it is, among calls that wait for a lock or for another call."""

import asyncio
from contextlib import closing

import pytest

from tests.fleet import until
from tests.ledger.model import Write
from tests.ledger.script import Script
from toolbus_executor.ledger import Seen, Verdict
from toolbus_executor.waits import Waits


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_starving_write_gets_its_lock_ahead_of_later_ones(redis_server, fleet_name, cancelled):
    with closing(Script(redis_server.url, fleet_name)) as script:
        script.lapse()  # past the time in which a new ledger grants no lock
        holder, starving, later = (
            Write(id_, id_, "ordinary", id_, "", "", "order", 0)
            for id_ in sorted(script.new_id() for _ in range(3))
        )
        assert script.claim(holder, "a") == "run"
        for _ in range(100):
            assert script.claim(starving, "b", starving=True) == "wait"
            if script.keep_promises():
                break
        script.finish(holder, "a", "applied", False)

        assert script.claim(later, "a") == "wait"
        if cancelled:
            script.cancel(starving)
        else:
            assert script.claim(starving, "b", starving=True) == "run"
            script.finish(starving, "b", "applied", False)
        assert script.claim(later, "a") == "run"


async def test_a_call_that_comes_from_another_line_keeps_its_age():
    waits, free, asked, ran = Waits(), [], set(), []

    async def wait(age):
        async def ask():
            asked.add(age)
            return Verdict("run" if free and age == 1 + len(ran) else "wait", "lock")

        await waits.until_changed((str(age),), "lock", ask, age, 3600)
        ran.append(age)

    waiting = asyncio.gather(*map(wait, (2, 3, 1)))
    await until(lambda: 1 in asked)
    assert 3 not in asked
    free.append(True)
    await waiting
    assert ran == [1, 2, 3]


async def test_all_that_wait_for_a_call_ask_together_when_it_ends():
    waits, asking, answer = Waits(), [], asyncio.Event()

    async def ask():
        asking.append(1)
        if len(asking) > 1:
            await answer.wait()
        return Verdict("seen", seen=Seen("twin", {"state": "done"}, b"", "", ""))

    waiting = asyncio.gather(*(waits.until_changed((str(n),), "twin", ask, n, 3600) for n in range(5)))
    await until(lambda: len(asking) == 5)
    answer.set()
    await waiting
    assert not waits.anyone()
