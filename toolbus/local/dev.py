"""A whole fleet's surroundings in one folder: Kafka, Redis, keys, topics, and an env file that names them."""

import asyncio
import fcntl
import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from toolbus import keyfiles
from toolbus_executor.ledger import begin_epoch
from toolbus_executor.ledger.store import open_store
from toolbus_schemas.bus.admin import apply_topics
from toolbus_schemas.keys import ROLES
from toolbus_schemas.settings import ExecutorSettings

from .node import start_together
from .process import LocalError
from .programs import Progress, quiet
from .servers import Kafka, Redis

CALL_PARTITIONS = 4


@contextmanager
def dev_stack(
    folder: Path,
    progress: Progress = quiet,
    *,
    fleet: str = "toolbus",
    full_compiler: bool = False,
    roles: Iterable[str] = (),
) -> Iterator[dict[str, str]]:
    """Gives the settings, which are also in the folder's `env` for as long as the servers run."""
    folder = folder.absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LocalError(f"`toolbus dev` is running in {folder} already.") from None
        env_file = folder / "env"
        env_file.unlink(missing_ok=True)
        (folder / ".gitignore").write_text("*\n")
        if not (folder / "keys").exists():
            keyfiles.create(folder / "keys", "dev")

        kafka = Kafka(folder / "kafka", progress=progress, full_compiler=full_compiler)
        redis = Redis(folder / "redis", progress=progress)
        stack.callback(kafka.stop)
        stack.callback(redis.stop)
        progress("Starting Kafka and Redis")
        start_together([*kafka.nodes, redis])

        settings = fleet_settings(fleet, kafka.bootstrap, redis.url, folder / "keys")
        if roles:
            settings["TOOLBUS_ROLES"] = ",".join(sorted(roles))  # so that commands need no --role
        draft = folder / "env.draft"
        draft.write_text("".join(f"{name}={_quoted(value)}\n" for name, value in settings.items()))
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
            thread.submit(asyncio.run, prepare(executor_settings(settings))).result()
        draft.replace(env_file)
        stack.callback(env_file.unlink, missing_ok=True)
        yield settings


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if re.search(r"[\s#'\"]", value) else value


def fleet_settings(fleet: str, kafka: str, redis: str, keys: Path) -> dict[str, str]:
    return {
        "TOOLBUS_FLEET": fleet,
        "TOOLBUS_KAFKA": kafka,
        "TOOLBUS_REDIS": redis,
        **{f"TOOLBUS_{role.upper()}_KEYS": str(keyfiles.path_of(keys, role)) for role in ROLES},
        "TOOLBUS_CREATE_TOPICS": "true",
        "TOOLBUS_LOG_FORMAT": "text",
    }


def executor_settings(settings: dict[str, str]) -> ExecutorSettings:
    given = {field: settings.get(ExecutorSettings.variable(field)) for field in ExecutorSettings.model_fields}
    return ExecutorSettings.load(**given)


async def prepare(settings: ExecutorSettings) -> None:
    await apply_topics(settings, partitions=CALL_PARTITIONS)
    store = open_store(settings)
    try:
        await begin_epoch(store, settings.fleet, settings.lease_seconds)
    finally:
        await store.close()
