"""Whose turn it is, among calls that wait for a lock or for another call."""

import asyncio
from contextlib import closing

from tests.fleet import until
from tests.ledger.model import Write
from tests.ledger.script import Script
from toolbus_executor.ledger import Seen, Verdict
from toolbus_executor.waits import Waits


def test_a_starving_write_gets_its_lock_ahead_of_later_ones(redis_server, fleet_name):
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
        assert script.claim(starving, "b", starving=True) == "run"
        script.finish(starving, "b", "applied", False)
        assert script.claim(later, "a") == "run"


async def test_a_call_in_front_for_long_says_so(monkeypatch):
    async def ask(starving):
        return Verdict("run" if starving else "wait", "lock")

    monkeypatch.setattr("toolbus_executor.waits._STARVING_SECONDS", 0.01)
    assert (await Waits().until_changed("own", "lock", ask, 3600)).kind == "run"


async def test_all_that_wait_for_a_call_ask_together_when_it_ends():
    waits, asking, answer = Waits(), [], asyncio.Event()

    async def ask(starving):
        asking.append(1)
        if len(asking) > 1:
            await answer.wait()
        return Verdict("seen", seen=Seen("twin", {"state": "done"}, b"", "", ""))

    waiting = asyncio.gather(*(waits.until_changed(str(n), "twin", ask, 3600) for n in range(5)))
    await until(lambda: len(asking) == 5)
    answer.set()
    await waiting
    assert not waits.anyone()
