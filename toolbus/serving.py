"""An executor as a process: its toolbox, logs, telemetry and signals."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from opentelemetry import trace

from toolbus_executor.ledger.store import check_store, open_store
from toolbus_executor.toolbox import Toolbox
from toolbus_executor.worker import Worker, declared_secrets
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.keys import KeyFile
from toolbus_schemas.logs import configure_logging
from toolbus_schemas.settings import ExecutorSettings, SettingsError
from toolbus_schemas.telemetry import own_tracer_provider

log = logging.getLogger("toolbus")


def load_toolbox(target: str) -> Toolbox:
    """The toolbox that MODULE:TOOLBOX names. The working directory is searched first."""
    module_name, _, name = target.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)) or module_name.endswith(
        ".py"
    ):
        raise SettingsError(f"Name the toolbox as MODULE:TOOLBOX, such as shop.tools:tools, not {target!r}.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module's own import failed, and the traceback shows where
        raise SettingsError(f"There is no module {module_name} here or installed.") from None
    toolbox = getattr(module, name, None)
    if not isinstance(toolbox, Toolbox):
        there = [key for key, value in vars(module).items() if isinstance(value, Toolbox)]
        raise SettingsError(
            f"{module_name} has no Toolbox named {name}. It has: {', '.join(there) or 'none'}."
        )
    return toolbox


async def serve(
    toolbox: Toolbox, settings: ExecutorSettings, ready: Callable[[], None] = lambda: None
) -> None:
    """Take calls until SIGTERM or SIGINT, and then drain."""
    secrets = declared_secrets(toolbox, settings)
    configure_logging(settings.log_level, settings.log_format, secrets.redactor.text)
    keys = KeyFile(settings.executor_keys, "executor")
    if provider := own_tracer_provider(f"{settings.fleet}-executor"):
        trace.set_tracer_provider(provider)
    store = open_store(settings)
    worker = Worker(toolbox, settings, keys, KafkaBus(settings), store, secrets)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, worker.stop)
    try:
        await check_store(store)
        async with worker:
            # All that start-up made lives for good, and calls make few cycles: collect less, and less often.
            gc.freeze()
            gc.set_threshold(50_000, 10, 10)
            log.info("Ready: serving %d tools for the fleet %s.", len(toolbox.tools), settings.fleet)
            ready()
            await worker.serve()
            log.info("Draining.")
    finally:
        await store.close()
        if provider:
            provider.shutdown()
