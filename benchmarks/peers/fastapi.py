"""A bare FastAPI endpoint: no queue, and no checks but pydantic's."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp
import orjson
import uvicorn
from fastapi import FastAPI

from benchmarks.load import Job, Lane
from benchmarks.workload import Call, collect_rarely, lookup_account, lookup_history

_ADDRESS = os.environ["BENCH_ADDRESS"]
_JSON = {"content-type": "application/json"}

app = FastAPI()
for work in (lookup_account, lookup_history):
    app.post(f"/{work.__name__}")(work)


@asynccontextmanager
async def caller() -> AsyncIterator[Callable[[Job], list[Lane]]]:
    async with aiohttp.ClientSession(f"http://{_ADDRESS}", connector=aiohttp.TCPConnector(limit=0)) as http:

        async def send(call: Call) -> None:
            async with http.post(f"/{call.tool}", data=orjson.dumps(call.arguments), headers=_JSON) as reply:
                call.check(str(reply.reason), orjson.loads(await reply.read()))

        yield lambda job: [send] * job.in_flight


if __name__ == "__main__":
    host, port = _ADDRESS.split(":")
    collect_rarely()
    uvicorn.run(
        app,
        host=host,
        port=int(port),
        loop="uvloop",
        http="httptools",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=600,
    )
