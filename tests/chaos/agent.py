"""An agent service: it starts scenarios at a steady rate, and after a crash plays the open ones again."""

import asyncio
import signal
import sys
from itertools import count
from pathlib import Path

import uvloop

from tests.chaos.history import Journal
from tests.chaos.workload import CALLS_PER_SCENARIO, Scenario
from toolbus import Client, Issuer

MOST_AT_ONCE = 200


async def serve(service, path, seed, rate, lease):
    journal, issuer, loop = Journal(Path(path)), Issuer(), asyncio.get_running_loop()
    lines = journal.news()
    begun, ended = ({line[1] for line in lines if line[0] == kind} for kind in ("begun", "ended"))
    stopping, room = asyncio.Event(), asyncio.Semaphore(MOST_AT_ONCE)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)

    async def play(number):
        scenario = Scenario(client, issuer, journal, seed, number, float(lease))
        if number not in begun or scenario.resumable:
            journal.add("begun", number)
            await scenario.play()
        journal.add("ended", number)
        room.release()

    async with Client(service) as client, asyncio.TaskGroup() as plays:
        print("Ready", flush=True)
        due = loop.time()
        for number in (number for number in count() if number not in ended):
            await room.acquire()
            if number not in begun:
                due = max(due + CALLS_PER_SCENARIO / float(rate), loop.time() - 1)
                await asyncio.sleep(max(due - loop.time(), 0))
                if stopping.is_set():
                    break
            plays.create_task(play(number))


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
