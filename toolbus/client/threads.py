"""Blocking work for a client, which may still be closing while the interpreter exits."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context


async def in_thread[T](work: Callable[[], T]) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, copy_context().run, work)
    except RuntimeError:  # the exit has ended the thread pools
        return work()
    return await running
