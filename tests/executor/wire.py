"""Calls made by hand, as a client in another language or a hostile service would make them."""

import time

from toolbus_schemas import events, topics
from toolbus_schemas.ids import new_call_id


def call_record(
    session, tool, arguments=b"{}", *, partition=0, call_id=None, step="", idempotency_key="0", host_key=False
):
    now = int(time.time() * 1000)
    call_id = call_id or new_call_id(now, now + 120_000)
    body = events.encode_body((host_key, False, False, idempotency_key, step), arguments)
    return call_id, events.encode_call(
        session._envelope, session._key, call_id.encode(), "run", tool, partition, body
    )


async def publish(fleet, *values, topic=None, partition=0, key=b"key"):
    publisher = await fleet.bus.publisher()
    for value in values:
        assert await publisher.send(topic or topics.calls(fleet.name), partition, key, value)
    await publisher.close()
