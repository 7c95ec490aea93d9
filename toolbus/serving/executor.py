"""One executor process, from its start to its drain."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import uvloop
from opentelemetry import trace

from toolbus.children import own_children, redact_children
from toolbus_executor.ledger.store import Store, open_store
from toolbus_executor.secrets import Secrets
from toolbus_executor.toolbox import Toolbox
from toolbus_executor.worker import Worker, declared_secrets
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.keys import KeyFile
from toolbus_schemas.logs import configure_logging
from toolbus_schemas.redaction import Redactor
from toolbus_schemas.settings import ExecutorSettings
from toolbus_schemas.telemetry import own_tracer_provider

from .board import REPORT_SECONDS, Board, Phase, Report
from .errors import EXPLAINED, ExecutorFailed, summary
from .monitor import monitored
from .store import check_store
from .tally import Tally

log = logging.getLogger("toolbus")


def run_loop(work: Coroutine[Any, Any, None]) -> None:
    """Run an executor to its end. Its loop is left open, since closing it would wait for hung threads."""
    # Tools' connections to a few hosts would use up the usual 1,024 files, and leave none for Redis or Kafka.
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop = uvloop.new_event_loop()
    task = loop.create_task(work)
    with own_children():
        while not task.done():
            # In a task that a tool started, either stops the loop. Whoever awaits that task gets the error.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_until_complete(task)
    task.result()


async def serve(
    toolbox: Toolbox, settings: ExecutorSettings, ready: Callable[[], None] = lambda: None
) -> None:
    """Take calls until SIGTERM or SIGINT, and then drain."""
    secrets = start_logging(toolbox, settings)

    def started() -> None:
        log.info("Ready: serving %d tools for the fleet %s.", len(toolbox.tools), settings.fleet)
        ready()

    board = Board(1, settings.stall_seconds)
    with monitored(board, settings) as watched:
        await execute(toolbox, settings, secrets, partial(board.post, 0) if watched else None, started)


def start_logging(toolbox: Toolbox, settings: ExecutorSettings) -> Secrets:
    """Gives the secrets that the log now hides."""
    secrets = declared_secrets(toolbox, settings)
    # These are only guessed from their names, so other tools' results keep them.
    of_mounts = Redactor(value for mount in toolbox.mounts.values() for value in mount.server.credentials)
    configure_logging(
        settings.log_level, settings.log_format, lambda text: of_mounts.text(secrets.redactor.text(text))
    )
    redact_children(secrets.redactor, of_mounts)
    return secrets


async def execute(
    toolbox: Toolbox,
    settings: ExecutorSettings,
    secrets: Secrets,
    post: Callable[[Report], None] | None,
    started: Callable[[], None] = lambda: None,
) -> None:
    """Raises only `EXPLAINED` errors."""
    reporter = _Reporter(post)
    try:
        async with AsyncExitStack() as stack:
            keys = KeyFile(settings.executor_keys, "executor")
            if provider := own_tracer_provider(f"{settings.fleet}-executor"):
                trace.set_tracer_provider(provider)
                stack.callback(provider.shutdown)
            store = open_store(settings)
            stack.push_async_callback(store.close)
            worker = Worker(toolbox, settings, keys, KafkaBus(settings), store, secrets, reporter.tally)
            stack.enter_context(reporter.following(worker))
            if not await _start(stack, worker, store, settings.fleet):
                return
            # All that start-up made lives for good, and calls make few cycles: collect less, and less often.
            gc.freeze()
            gc.set_threshold(50_000, 10, 10)
            reporter.enter("serving")
            started()
            try:
                await worker.serve()
            finally:
                reporter.enter("draining")
                log.info("Draining.")
    except EXPLAINED:
        raise
    except Exception as error:
        starting = reporter.phase == "starting"
        log.log(logging.DEBUG if starting else logging.ERROR, "The executor failed.", exc_info=True)
        cause = summary(error, secrets.redactor.text)
        raise ExecutorFailed(f"The executor {'cannot start' if starting else 'failed'}: {cause}") from None


async def _start(stack: AsyncExitStack, worker: Worker, store: Store, fleet: str) -> bool:
    """False if a signal came first. A start that hangs, say in the lifespan, is not waited for."""
    loop = asyncio.get_running_loop()

    def stop(number: int) -> None:
        worker.stop(impatient=number == signal.SIGINT)
        with suppress(RuntimeError):  # the start is over already
            patience.reschedule(loop.time())

    try:
        async with asyncio.timeout(None) as patience:
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, stop, number)
            await check_store(store, fleet)
            await stack.enter_async_context(worker)
    except TimeoutError:
        if not patience.expired():
            raise
    return not patience.expired()


class _Reporter:
    """Posts a report from the event loop, at each change of phase and twice a second."""

    def __init__(self, post: Callable[[Report], None] | None) -> None:
        self.phase: Phase = "starting"
        self.tally = Tally() if post else None
        self._post = post

    @contextmanager
    def following(self, worker: Worker) -> Iterator[None]:
        self._worker = worker
        task = asyncio.create_task(self._keep_reporting())
        try:
            yield
        finally:
            task.cancel()
            self._report()

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self._report()

    async def _keep_reporting(self) -> None:
        while self._post:
            await asyncio.sleep(REPORT_SECONDS)
            self._report()

    def _report(self) -> None:
        if self._post and self.tally and self.phase != "starting":
            self._post(Report(self.phase, self._worker.status(), Tally.of([self.tally])))
