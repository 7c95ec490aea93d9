"""Splunk's HTTP Event Collector."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Sequence
from typing import Any

import orjson

from toolbus_consumers.formats import Item, Ocsf
from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks import Busy, Receipt
from toolbus_consumers.sinks.http import Endpoint

# Invalid data format, event field required, event field blank, bad indexed fields. Any other code
# under a 400, such as 7 for a wrong index, is a fault of the set-up even when it names an event.
_BAD_EVENT_CODES = (6, 12, 13, 15)


class Splunk:
    format = Ocsf()
    # An acknowledgment can take seconds, so many deliveries wait side by side.
    window = 32

    def __init__(self, settings: SinkSettings) -> None:
        if settings.sink_token is None:
            raise settings.missing("sink_token")
        headers = {
            "Authorization": f"Splunk {settings.sink_token.get_secret_value()}",
            "X-Splunk-Request-Channel": str(uuid.uuid4()),
        }
        self._endpoint = Endpoint(settings, headers)
        self._collector = self._endpoint.url.partition("/services/collector")[0] + "/services/collector"
        labels = {"source": "toolbus", "sourcetype": "toolbus:ocsf"}
        if settings.sink_index:
            labels["index"] = settings.sink_index
        self._labels = orjson.dumps(labels)[1:-1]
        self._ack_seconds = settings.sink_ack_seconds
        self._acks_off = False
        self._uploads = asyncio.Semaphore(4)
        self._awaited: dict[int, object] = {}

    async def send(self, items: Sequence[Item]) -> Receipt:
        async with self._uploads:
            status, answer = await self._endpoint.request(
                "POST", f"{self._collector}/event", self._body(items)
            )
        ack = answer.get("ackId", answer.get("ackID"))
        if status == 200 and answer.get("code") == 0:
            self._acks_off = ack is None
            if ack is not None:
                await self._acknowledged(ack)
            return Receipt()
        bad: Any = answer.get("invalid-event-number")
        if status != 400 or answer.get("code") not in _BAD_EVENT_CODES or bad not in range(len(items)):
            raise self._endpoint.refusal(status, answer)
        # Splunk has taken the events before the bad one, but may give nothing to confirm them with.
        if ack is not None:
            await self._acknowledged(ack)
        unconfirmed = items[:bad] if ack is None and not self._acks_off else []
        return Receipt([*unconfirmed, *items[bad + 1 :]], [(items[bad], str(answer.get("text")))])

    def _body(self, items: Sequence[Item]) -> bytes:
        return b"".join(
            b'{"time":%d.%03d,%b,"event":%b}\n' % (*divmod(item.time, 1000), self._labels, item.body)
            for item in items
        )

    async def _acknowledged(self, ack: int) -> None:
        give_up, pause = time.monotonic() + self._ack_seconds, 0.05
        mine = self._awaited[ack] = object()
        try:
            while time.monotonic() < give_up:
                await asyncio.sleep(pause)
                pause = min(2 * pause, 2)
                try:
                    status, answer = await self._endpoint.request(
                        "POST", f"{self._collector}/ack", orjson.dumps({"acks": [ack]})
                    )
                except Busy:
                    continue
                if self._awaited.get(ack) is not mine:
                    raise Busy("Splunk has restarted, and given an acknowledgment's number to other events")
                if status in (401, 403):
                    raise self._endpoint.refusal(status, answer)
                if status != 200:
                    raise Busy(f"Splunk cannot confirm events that it took: {self._endpoint.quoted(answer)}")
                if isinstance(acks := answer.get("acks"), dict) and acks.get(str(ack)) is True:
                    return
            raise Busy(f"Splunk has not acknowledged events within {self._ack_seconds:g} s")
        finally:
            if self._awaited.get(ack) is mine:
                del self._awaited[ack]

    async def close(self) -> None:
        await self._endpoint.close()
