"""Syslog (RFC 5424) over TCP or TLS, each message led by its length."""

import asyncio
import re
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from toolbus_consumers.formats import Format, Item
from toolbus_consumers.settings import SinkSettings
from toolbus_consumers.sinks import Busy, Receipt, TooSlow, untrusted
from toolbus_schemas.settings import SettingsError

# Past its limit, by default 8,096 bytes for rsyslog, a receiver cuts a message or splits it in two.
MAX_MESSAGE_BYTES = 8000
MAX_BODY_BYTES = MAX_MESSAGE_BYTES - 128  # the rest is for the header

_URL = re.compile(r"(?P<scheme>tcp|tls)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>\d{1,5}))?/?", re.I)
_TIMEOUT_SECONDS = 20
_LOG_AUDIT = 13
_LEVELS = (6, 6, 5, 4, 3, 2)  # by OCSF's severity


class Syslog:
    window = 1

    def __init__(self, settings: SinkSettings, form: Format) -> None:
        if settings.sink_url is None:
            raise settings.missing("sink_url")
        url = _URL.fullmatch(settings.sink_url)
        if url is None or int(url["port"] or 0) > 65535:
            raise SettingsError("TOOLBUS_SINK_URL: for syslog, write tls://host:port or tcp://host:port.")
        self.format = form
        self._url = settings.sink_url
        self._tls = settings.tls() if url["scheme"].lower() == "tls" else None
        self._address = url["host"].strip("[]"), int(url["port"] or (6514 if self._tls else 514))
        self._host = re.sub(r"[^!-~]", "", socket.gethostname())[:64].encode() or b"-"

    async def send(self, items: Sequence[Item]) -> Receipt:
        receipt, frames = Receipt(), []
        for item in items:
            seconds, milliseconds = divmod(item.time, 1000)
            priority = _LOG_AUDIT * 8 + _LEVELS[item.severity]
            fields = (priority, _stamp(seconds), milliseconds, self._host, item.body)
            message = b"<%d>1 %b.%03dZ %b toolbus - audit - %b" % fields
            if len(message) > MAX_MESSAGE_BYTES:
                receipt.refused.append((item, f"longer than the {MAX_MESSAGE_BYTES} bytes of a message"))
            else:
                frames.append(b"%d %b" % (len(message), message))
        try:
            await asyncio.to_thread(self._transmit, b"".join(frames))
        except ssl.SSLCertVerificationError as error:
            raise untrusted(self._url, error) from None
        except OSError as error:
            raise (TooSlow if isinstance(error, TimeoutError) else Busy)(f"{self._url}: {error}") from None
        return receipt

    def _transmit(self, data: bytes) -> None:
        """Syslog acknowledges nothing. But a receiver that hangs up on unread data resets the connection,
        so a clean close after ours shows that it has read everything."""
        with socket.create_connection(self._address, _TIMEOUT_SECONDS) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is None:
                plain.sendall(data)
                _await_close(plain)
                return
            with self._tls.wrap_socket(plain, server_hostname=self._address[0]) as secure:
                secure.sendall(data)
                with suppress(ssl.SSLEOFError):  # some receivers close without TLS's own goodbye
                    secure.unwrap()
                _await_close(secure)

    async def close(self) -> None:
        """No connection outlasts a delivery."""


def _await_close(connection: socket.socket) -> None:
    connection.shutdown(socket.SHUT_WR)
    if connection.recv(1):
        raise OSError("it answers, so it is not a syslog receiver of this kind")
    # A close that crossed our data is followed by a reset, up to a round trip later.
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while _connected(connection):
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        time.sleep(0.001)
    if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, "it hung up early")


def _connected(connection: socket.socket) -> bool:
    """After both sides have closed, true until all that we sent is acknowledged or a reset comes."""
    with suppress(OSError):
        return bool(connection.getpeername())
    return False


@lru_cache(64)
def _stamp(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode()
