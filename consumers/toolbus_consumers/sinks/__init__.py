"""Where the forwarder ships the log."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from toolbus_consumers.formats import Format, Item


class SinkError(Exception):
    """Trying again cannot help until someone changes something. The message names the cause."""


class Busy(Exception):
    """The sink is down or overloaded. Any of the items may have arrived."""


class TooSlow(Busy):
    """The sink did not get through the items in time. It may get through fewer."""


class TooLarge(Exception):
    """The sink takes less at once. None of the items has arrived."""


@dataclass
class Receipt:
    """Whatever is not listed here was accepted."""

    again: list[Item] = field(default_factory=list)
    refused: list[tuple[Item, str]] = field(default_factory=list)  # for good, and why
    busy: str = ""  # why to wait before sending `again`
    unconfirmed: Sequence[Item] = ()  # to send again apart from `again`, whose refusals would repeat them


class Sink(Protocol):
    @property
    def format(self) -> Format: ...

    @property
    def window(self) -> int:
        """How many deliveries may be under way at once. With 1, they arrive in order."""

    async def send(self, items: Sequence[Item]) -> Receipt: ...

    async def close(self) -> None: ...


def untrusted(address: str, error: ssl.SSLCertVerificationError) -> SinkError:
    return SinkError(
        f"The certificate of {address} is not trusted: {error.verify_message}. "
        "For a private CA, set TOOLBUS_SINK_CA_FILE."
    )
