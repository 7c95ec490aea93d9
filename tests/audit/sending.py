"""Events into a sink, without Kafka."""

from tests.audit.logs import Log
from toolbus_consumers.delivery import Delivery
from toolbus_consumers.parked import Parked
from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks.choice import make_sink

LOG = Log()


def sink_of(name, **settings):
    return make_sink(
        name, SinkSettings.load(**{f"sink_{key}": value for key, value in settings.items()}), "f"
    )


def items(sink, events):
    seal, proven, _ = LOG.checked(*events)
    return sink.format.batch(seal, proven)


async def send(sink, events, parked_folder):
    try:
        await Delivery(sink, Parked(parked_folder, "group"), "f").deliver(items(sink, events))
    finally:
        await sink.close()
