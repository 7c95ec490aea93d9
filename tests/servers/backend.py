"""The choice between local processes and containers."""

import os

from toolbus.local.node import LocalRunner


def backend_name():
    name = os.environ.get("TEST_BACKEND") or "local"
    if name not in ("local", "containers"):
        raise ValueError(f"TEST_BACKEND must be local or containers, not {name!r}.")
    return name


def runner():
    if backend_name() == "local":
        return LocalRunner(print)
    from tests.servers.containers import ContainerRunner

    return ContainerRunner()
