"""taskiq on Redis streams."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from taskiq.cli.worker.args import WorkerArgs
from taskiq.cli.worker.run import start_listen
from taskiq.serializers import ORJSONSerializer
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.load import Job, Lane
from benchmarks.workload import Call, collect_rarely, lookup_account, lookup_history

_URL = os.environ["BENCH_ADDRESS"]
_results: RedisAsyncResultBackend[Any] = RedisAsyncResultBackend(
    _URL, keep_results=False, serializer=ORJSONSerializer(), max_connection_pool_size=512
)
broker = (
    RedisStreamBroker(_URL, consumer_id="0", maxlen=10_000, max_connection_pool_size=512)
    .with_result_backend(_results)
    .with_serializer(ORJSONSerializer())
)
_tasks = {
    work.__name__: broker.register_task(work, work.__name__) for work in (lookup_account, lookup_history)
}
for _task in _tasks.values():
    _task.return_type = None  # the other clients get plain data too, and do not pay to validate it again


def lanes(job: Job) -> list[Lane]:
    poll = 0.001 if job.in_flight == 1 else 0.01

    async def send(call: Call) -> None:
        task = await _tasks[call.tool].kiq(call.arguments)
        result = await task.wait_result(check_interval=poll, timeout=60)
        call.check("TOOL_FAILED" if result.is_err else "OK", result.return_value, result.error)

    return [send] * job.in_flight


@asynccontextmanager
async def caller() -> AsyncIterator[Callable[[Job], list[Lane]]]:
    await broker.startup()
    yield lanes
    await broker.shutdown()


if __name__ == "__main__":
    collect_rarely()
    print("Ready", flush=True)
    # What `taskiq worker --workers 1` runs in its one child.
    start_listen(WorkerArgs(f"{__name__}:broker", [], configure_logging=False, max_async_tasks=100))
