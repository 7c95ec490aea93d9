"""A sink by its name."""

from toolbus_consumers.formats import Cef, Format, Ocsf
from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks import Sink
from toolbus_consumers.sinks.elastic import Elastic
from toolbus_consumers.sinks.lines import RotatingFiles, Stdout
from toolbus_consumers.sinks.splunk import Splunk
from toolbus_consumers.sinks.syslog import MAX_BODY_BYTES, Syslog
from toolbus_schemas.settings import SettingsError


def make_sink(name: str, settings: SinkSettings, fleet: str) -> Sink:
    wanted = settings.sink_format
    if name == "syslog":
        return Syslog(settings, Ocsf(most_bytes=MAX_BODY_BYTES) if wanted == "ocsf" else Cef())
    if name == "stdout":
        form: Format = Cef() if wanted == "cef" else Ocsf(proof=True)
        return Stdout(form)
    if wanted == "cef":
        raise SettingsError(f"TOOLBUS_SINK_FORMAT is cef, but the {name} sink takes only ocsf. Remove it.")
    if name == "file":
        return RotatingFiles(settings, fleet)
    return Splunk(settings) if name == "splunk" else Elastic(settings, fleet)
