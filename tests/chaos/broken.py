"""The same tools, in an executor whose ledger is broken on purpose. The checker has to notice."""

from functools import partialmethod

from tests.chaos.toolbox import tools
from toolbus_executor.ledger.store import SCRIPT, Store

__all__ = ["tools"]

# What each of these functions does first.
SABOTAGE = {
    "local function blocked(": "do return nil end",
    "local function twin_of_write(": "do return nil end",
    "local function over_budget(": "do return nil end",
    "local function rate_wait(": "do return 0 end",
}

script = SCRIPT
for function, first in SABOTAGE.items():
    body = script.index("\n", script.index(function))
    script = f"{script[:body]} {first}{script[body:]}"
Store.__init__ = partialmethod(Store.__init__, script=script)
