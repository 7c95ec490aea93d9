"""Finding the toolbox that MODULE:TOOLBOX names."""

import sys
from importlib import import_module
from pathlib import Path

from toolbus_executor.toolbox import Toolbox
from toolbus_schemas.settings import SettingsError

from .errors import summary


def load_toolbox(target: str) -> Toolbox:
    """The working directory is searched first."""
    module_name, _, name = target.partition(":")
    parts = (*module_name.split("."), name)
    if not all(part.isidentifier() for part in parts) or module_name.endswith(".py"):
        raise SettingsError(f"Name the toolbox as MODULE:TOOLBOX, such as shop.tools:tools, not {target!r}.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise SettingsError(f"There is no module {module_name} here or installed.") from None
        raise SettingsError(f"Cannot import {module_name}: {summary(error)}") from error
    toolbox = getattr(module, name, None)
    if not isinstance(toolbox, Toolbox):
        there = [key for key, value in vars(module).items() if isinstance(value, Toolbox)]
        raise SettingsError(
            f"{module_name} has no Toolbox named {name}. It has: {', '.join(there) or 'none'}."
        )
    return toolbox
