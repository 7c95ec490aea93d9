"""The bulk API of Elasticsearch and OpenSearch."""

import re
import time
from collections.abc import Sequence
from typing import Any

import orjson

from toolbus_consumers.formats import Item, Ocsf
from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks import Receipt
from toolbus_consumers.sinks.http import Endpoint
from toolbus_schemas.settings import SettingsError

_INDEX = re.compile(r"[a-z0-9][a-z0-9._-]{0,200}")
_DAY = 86_400_000
# A 400 of these types is about the index or the cluster, not about the event.
_SETUP_FAULTS = ("index_", "invalid_index", "validation_", "action_request_validation", "cluster_")

# Left to guess, the server would make a date field of the first run id that looks like a date,
# and then refuse every other event of the day.
_MAPPINGS = orjson.dumps(
    {
        "mappings": {
            "date_detection": False,
            "dynamic_templates": [{"text": {"match_mapping_type": "string", "mapping": {"type": "keyword"}}}],
            "properties": {"@timestamp": {"type": "date"}, "time": {"type": "date"}},
        }
    }
)


class Elastic:
    format = Ocsf()
    window = 4

    def __init__(self, settings: SinkSettings, fleet: str) -> None:
        self._prefix = settings.sink_index or f"{fleet.lower()}-audit"
        if not _INDEX.fullmatch(self._prefix):
            raise SettingsError("TOOLBUS_SINK_INDEX: use lower-case letters, digits, '.', '-' and '_'.")
        token = settings.sink_token
        self._endpoint = Endpoint(
            settings, {"Authorization": f"ApiKey {token.get_secret_value()}"} if token else {}
        )
        self._indices: dict[int, bytes] = {}

    async def send(self, items: Sequence[Item]) -> Receipt:
        # An id is unique only within one index, so a redelivered call must find the same one.
        for day in {item.stable_time // _DAY for item in items} - self._indices.keys():
            await self._prepare(day)
        url = f"{self._endpoint.url}/_bulk?filter_path=errors,error,items.*.status,items.*.error"
        status, answer = await self._endpoint.request("POST", url, self._body(items), "x-ndjson")
        results = answer.get("items")
        if status != 200 or not isinstance(results, list) or len(results) != len(items):
            raise self._endpoint.refusal(status, answer)
        receipt = Receipt()
        for item, result in zip(items, results, strict=True):
            match result:
                case {"create": {"status": 200 | 201 | 409}}:  # 409: it is there already
                    pass
                case {"create": {"status": int(code)} as outcome}:
                    self._sort(item, code, outcome.get("error"), receipt)
                case _:
                    raise self._endpoint.refusal(status, result)
        return receipt

    def _body(self, items: Sequence[Item]) -> bytes:
        return b"".join(
            b'{"create":{"_index":"%b","_id":"%b"}}\n{"@timestamp":%d,%b\n'
            % (self._indices[item.stable_time // _DAY], item.id.encode(), item.time, item.body[1:])
            for item in items
        )

    def _sort(self, item: Item, status: int, error: Any, receipt: Receipt) -> None:
        reason = f"{error.get('type')}: {error.get('reason')}" if isinstance(error, dict) else str(error)
        now = int(time.time() * 1000)
        if status == 429 or status >= 500:
            receipt.again.append(item)
            receipt.busy = self._endpoint.quoted(reason)
        elif item.stable_time // _DAY != now // _DAY:
            # The client's clock chose that index, and old ones get closed or blocked.
            receipt.again.append(item._replace(stable_time=now))
        elif status == 400 and not reason.startswith(_SETUP_FAULTS):
            receipt.refused.append((item, self._endpoint.quoted(reason)))
        else:
            raise self._endpoint.refusal(status, reason)

    async def _prepare(self, day: int) -> None:
        name = f"{self._prefix}-{time.strftime('%Y.%m.%d', time.gmtime(day * 86400))}"
        # Refused if it exists, or if administrators make the indices. The bulk request shows any real fault.
        await self._endpoint.request("PUT", f"{self._endpoint.url}/{name}", _MAPPINGS)
        self._indices[day] = name.encode()

    async def close(self) -> None:
        await self._endpoint.close()
