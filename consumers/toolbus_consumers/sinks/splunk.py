"""Splunk's HTTP Event Collector."""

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
from toolbus_consumers.waiting import Waiting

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
        token = settings.sink_token.get_secret_value()
        self._endpoint = Endpoint(settings, {"Authorization": f"Splunk {token}"})
        self._collector = self._endpoint.url.partition("/services/collector")[0] + "/services/collector"
        labels = {"source": "toolbus", "sourcetype": "toolbus:ocsf"}
        if settings.sink_index:
            labels["index"] = settings.sink_index
        self._labels = orjson.dumps(labels)[1:-1]
        self._ack_seconds = settings.sink_ack_seconds
        self._acks_off = False
        self._uploads = asyncio.Semaphore(4)
        self._idle_channels: list[str] = []
        self._waiting = Waiting("Splunk cannot be asked for acknowledgments, so events wait")

    async def send(self, items: Sequence[Item]) -> Receipt:
        # A restart numbers a channel's acknowledgments anew, so another request's could pass for this one's.
        # Each delivery has a channel to itself, and drops it on failure: its request may yet arrive.
        channel = self._idle_channels.pop() if self._idle_channels else str(uuid.uuid4())
        receipt = await self._send_on(channel, items)
        self._idle_channels.append(channel)
        return receipt

    async def _send_on(self, channel: str, items: Sequence[Item]) -> Receipt:
        async with self._uploads:
            status, answer = await self._post(channel, "event", self._body(items))
        ack = answer.get("ackId", answer.get("ackID"))
        if status == 200 and answer.get("code") == 0:
            self._acks_off = ack is None
            if ack is not None:
                await self._acknowledged(channel, ack)
            return Receipt()
        bad: Any = answer.get("invalid-event-number")
        if status != 400 or answer.get("code") not in _BAD_EVENT_CODES or bad not in range(len(items)):
            raise self._endpoint.refusal(status, answer)
        # Splunk has taken the events before the bad one, but may give nothing to confirm them with.
        if ack is not None:
            await self._acknowledged(channel, ack)
        unconfirmed = items[:bad] if ack is None and not self._acks_off else []
        refused = [(items[bad], self._endpoint.quoted(answer.get("text")))]
        return Receipt([*items[bad + 1 :]], refused, unconfirmed=unconfirmed)

    async def _post(self, channel: str, path: str, body: bytes) -> tuple[int, Any]:
        headers = {"X-Splunk-Request-Channel": channel}
        return await self._endpoint.request("POST", f"{self._collector}/{path}", body, headers=headers)

    def _body(self, items: Sequence[Item]) -> bytes:
        return b"".join(
            b'{"time":%d.%03d,%b,"event":%b}\n' % (*divmod(item.time, 1000), self._labels, item.body)
            for item in items
        )

    async def _acknowledged(self, channel: str, ack: int) -> None:
        give_up, pause, cause = time.monotonic() + self._ack_seconds, 0.05, ""
        while time.monotonic() < give_up:
            await asyncio.sleep(pause)
            pause, cause = min(2 * pause, 2), ""
            try:
                status, answer = await self._post(channel, "ack", orjson.dumps({"acks": [ack]}))
            except Busy as error:
                self._waiting.warn(error)
                cause = f": {error}"
                continue
            if status in (401, 403):
                raise self._endpoint.refusal(status, answer)
            if status != 200:
                raise Busy(f"Splunk cannot confirm events that it took: {self._endpoint.quoted(answer)}")
            if isinstance(acks := answer.get("acks"), dict) and acks.get(str(ack)) is True:
                return
        raise Busy(f"Splunk has not acknowledged events within {self._ack_seconds:g} s{cause}")

    async def close(self) -> None:
        await self._endpoint.close()
