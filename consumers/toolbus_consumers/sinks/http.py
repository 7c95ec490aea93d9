"""What the sinks that speak HTTP share."""

import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import httpx
import orjson

from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks import Busy, SinkError, TooLarge, TooSlow, untrusted
from toolbus_schemas.redaction import Redactor
from toolbus_schemas.settings import SettingsError
from toolbus_schemas.text import visible

_TIMEOUT = httpx.Timeout(90, connect=10)  # above the minute that Elasticsearch waits for a shard


class Endpoint:
    def __init__(self, settings: SinkSettings, headers: Mapping[str, str]) -> None:
        if settings.sink_url is None:
            raise settings.missing("sink_url")
        try:
            url = httpx.URL(settings.sink_url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
            raise SettingsError("TOOLBUS_SINK_URL: write it as https://host:port, with no password in it.")
        self.url = str(url).rstrip("/")
        user, password = settings.sink_username, settings.sink_password
        auth = (user, password.get_secret_value()) if user and password else None
        # A proxy's error page can echo the request's headers.
        secrets = [secret.get_secret_value() for secret in (settings.sink_token, password) if secret]
        self._redactor = Redactor([*secrets, ":".join(auth or ())])
        tls = settings.tls()
        try:
            self._client = httpx.AsyncClient(headers=headers, auth=auth, verify=tls, timeout=_TIMEOUT)
        except ImportError, ValueError, httpx.InvalidURL:  # its message may quote a password
            raise SettingsError(
                "Cannot use HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY: "
                "write a proxy as http://host:port. For socks5://, install httpx[socks]."
            ) from None

    async def request(
        self, method: str, url: str, body: bytes, kind: str = "json", headers: Mapping[str, str] = {}
    ) -> tuple[int, Any]:
        """The status and the JSON object of an answer that is not a call to wait."""
        try:
            response = await self._client.request(
                method, url, content=_once(body), headers={**headers, **_describing(body, kind)}
            )
        except (httpx.RequestError, ssl.SSLError) as error:
            for cause in _causes(error):
                if isinstance(cause, ssl.SSLCertVerificationError):
                    raise untrusted(self.url, cause) from None
            slow = isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout)
            raise (TooSlow if slow else Busy)(f"{self.url}: {_explained(error)}") from None
        status = response.status_code
        if status in (408, 429) or status >= 500:
            raise Busy(f"{self.url} answered {status}: {self.quoted(response.text)}")
        if status == 413:
            raise TooLarge
        if response.has_redirect_location:
            return status, {"text": self.quoted(f"a redirect to {response.headers['Location']}")}
        try:
            answer = orjson.loads(response.content)
        except orjson.JSONDecodeError:
            answer = None
        return status, answer if isinstance(answer, dict) else {"text": self.quoted(response.text)}

    def quoted(self, said: object) -> str:
        return visible(self._redactor.text(str(said)), 400)

    def refusal(self, status: int, said: object) -> SinkError:
        if status in (401, 403):
            check = "the credentials, and what they may write"
        else:
            check = "TOOLBUS_SINK_URL, TOOLBUS_SINK_INDEX and the credentials"
        return SinkError(f"{self.url} answered {status}: {self.quoted(said)}. Check {check}.")

    async def close(self) -> None:
        await self._client.aclose()


async def _once(body: bytes) -> AsyncIterator[bytes]:
    # httpx keeps a request in a reference cycle. Given as bytes, each body would wait for the collector.
    yield body


def _describing(body: bytes, kind: str) -> dict[str, str]:
    return {"Content-Type": f"application/{kind}", "Content-Length": str(len(body))}


def _explained(error: Exception) -> str:
    text = f"{type(error).__name__} {next(filter(None, map(str, _causes(error))), '')}".rstrip(". ")
    # A TLS server that turns a client away often just hangs up.
    if isinstance(error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError | ssl.SSLError):
        text += ". If this lasts, see whether the sink wants https:// or TOOLBUS_SINK_CERT_FILE"
    return text


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
