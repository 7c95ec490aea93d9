"""What a handler or hook knows of its call."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .calls import Call
from .secrets import Secrets

if TYPE_CHECKING:
    import httpx

    from .egress import Egress


@dataclass
class Surroundings:
    """What all calls of one executor share."""

    state: Any
    secrets: Secrets
    clock: Callable[[], float]
    closing: bool = False  # the executor is abandoning the calls that are left

    @cached_property
    def egress(self) -> Egress:
        from .egress import Egress  # httpx is loaded only by a fleet that uses it

        return Egress()

    async def close(self) -> None:
        if "egress" in self.__dict__:
            await self.egress.close()


class Context[State = Any]:
    """Who is calling comes from the signed session alone."""

    def __init__(self, call: Call, surroundings: Surroundings, seconds: float) -> None:
        self._call, self._surroundings = call, surroundings
        self._ends = time.monotonic() + seconds
        # Set when the call times out or is cancelled. A plain handler cannot be interrupted, but can look.
        self.cancelled = False

    @property
    def tenant(self) -> str:
        return self._call.caller.tenant

    @property
    def user(self) -> str:
        return self._call.caller.user

    @property
    def roles(self) -> frozenset[str]:
        return self._call.caller.roles

    @property
    def service(self) -> str:
        return self._call.caller.service

    @property
    def claims(self) -> dict[str, Any]:
        """The issuer's own claims."""
        return copy.deepcopy(self._call.caller.ext or {})

    @property
    def session_id(self) -> str:
        return self._call.caller.session

    @property
    def run_id(self) -> str:
        return self._call.run_id

    @property
    def call_id(self) -> str:
        """The id that the agent service knows the call by, also when it is resumed."""
        return self._call.subject or self._call.id

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at one write. Give it to the backend."""
        return self._call.idempotency_key

    @property
    def remaining(self) -> float:
        """Seconds until the handler's time is up."""
        return max(self._ends - time.monotonic(), 0)

    @property
    def state(self) -> State:
        """What the toolbox's lifespan yielded."""
        state: State = self._surroundings.state
        return state

    def secret(self, name: str) -> str:
        """One of the tool's declared secrets: the tenant's own, where there is one."""
        if name not in self._call.tool.secrets:
            raise LookupError(f"The tool {self._call.name} does not declare {name!r} in secrets=.")
        return self._surroundings.secrets.get(name, self.tenant)

    @cached_property
    def http(self) -> httpx.AsyncClient:
        """A pooled client that reaches only the tool's declared hosts, within the call's time."""
        return self._surroundings.egress.client(
            self._call.tool.hosts, self._ends, self.tenant, self._call.name
        )

    @cached_property
    def blocking_http(self) -> httpx.Client:
        """`http`, for plain handlers."""
        egress = self._surroundings.egress
        return egress.blocking_client(self._call.tool.hosts, self._ends, self.tenant, self._call.name)
