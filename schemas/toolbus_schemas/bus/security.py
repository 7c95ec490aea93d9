"""Opening one connection to a broker: TLS, SASL, and what to tell the operator when that fails."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import create_conn
from aiokafka.protocol.admin import ApiVersionRequest

from toolbus_schemas.bus import BusError
from toolbus_schemas.settings import KafkaSettings, SettingsError

# At DEBUG this logger prints whole requests, with passwords and tokens in them.
logging.getLogger("aiokafka.conn").setLevel(logging.ERROR)

CONNECT_SECONDS = 5
# Below the four minutes after which some cloud gateways forget a connection without saying so.
_IDLE_SECONDS = 180


class Connector:
    """Reads certificates, passwords and tokens anew for each connection, so that they can rotate."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._tokens = _Tokens(settings)

    async def connect(self, host: str, port: int, seconds: float, on_close: Callable[..., None]) -> Any:
        """An aiokafka connection whose requests time out after `seconds`."""
        settings = self._settings
        transport = "SSL" if settings.uses_tls else "PLAINTEXT"
        async with asyncio.timeout(CONNECT_SECONDS):
            connection = await create_conn(
                host,
                port,
                client_id="toolbus",
                request_timeout_ms=seconds * 1000,
                max_idle_ms=_IDLE_SECONDS * 1000,
                on_close=on_close,
                security_protocol=f"SASL_{transport}" if settings.kafka_sasl else transport,
                ssl_context=await asyncio.to_thread(settings.load_tls, "kafka")
                if settings.uses_tls
                else None,
                sasl_mechanism=settings.kafka_sasl,
                sasl_plain_username=settings.current("kafka_username"),
                sasl_plain_password=settings.current("kafka_password"),
                sasl_oauth_token_provider=self._tokens,
            )
            if settings.kafka_sasl == "OAUTHBEARER":
                await _check_accepted(connection)
        return connection

    def explain(self, error: Exception) -> str:
        """The cause of a failed connection or request, and its remedy."""
        settings = self._settings
        credentials = (
            "the token" if settings.kafka_sasl == "OAUTHBEARER" else "TOOLBUS_KAFKA_USERNAME and _PASSWORD"
        )
        match error:
            case BusError() | SettingsError():
                return str(error)
            case ssl.SSLCertVerificationError():
                return (
                    f"its certificate is not trusted ({error.verify_message}). Check TOOLBUS_KAFKA_CA_FILE."
                )
            case errors.SaslAuthenticationFailed():
                return f"it refused the credentials. Check {credentials}."
            case _ if refuses_credentials(error):
                return "it refused the client's certificate. Check TOOLBUS_KAFKA_CERT_FILE, and its expiry."
            case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
                return f"this listener does not offer {settings.kafka_sasl}. Check TOOLBUS_KAFKA_SASL."
            case TimeoutError():
                return "it did not answer in time. Check TOOLBUS_KAFKA, and TOOLBUS_KAFKA_TLS."
            case ssl.SSLError() | ConnectionResetError() | errors.KafkaConnectionError():
                return (
                    "it closed the connection. If it is running, check what this listener asks for: "
                    "TOOLBUS_KAFKA_TLS, TOOLBUS_KAFKA_CERT_FILE, TOOLBUS_KAFKA_SASL"
                    + (f" and {credentials}." if settings.kafka_sasl else ".")
                )
            case OSError():
                cause = "connection refused" if isinstance(error, ConnectionRefusedError) else error
                return f"{cause}. Check TOOLBUS_KAFKA, and that Kafka is running."
            case _:
                return f"its answer was not understood ({type(error).__name__}). Check TOOLBUS_KAFKA."


def refuses_credentials(error: Exception) -> bool:
    # Under TLS 1.3 the alert comes after the handshake, as the cause of a closed connection.
    alert = str(getattr(error.__cause__ or error, "reason", ""))
    return isinstance(error, errors.SaslAuthenticationFailed) or ("ALERT" in alert and "CERTIFICATE" in alert)


async def _check_accepted(connection: Any) -> None:
    """aiokafka takes the broker's refusal of a token for success. Only the next request shows it."""
    try:
        if (await connection.send(ApiVersionRequest())).error_code:
            raise errors.SaslAuthenticationFailed
    except BaseException:
        connection.close()
        raise


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._token = ""
        self._renew_at = 0.0

    async def token(self) -> str:
        if file := self._settings.kafka_token_file:
            try:
                return file.read_text(encoding="utf-8-sig").strip()
            except OSError, UnicodeDecodeError:
                raise BusError("TOOLBUS_KAFKA_TOKEN_FILE cannot be read as text.") from None
        if time.monotonic() >= self._renew_at:
            self._token, lifetime = await self._request()
            self._renew_at = time.monotonic() + lifetime / 2
        return self._token

    async def _request(self) -> tuple[str, float]:
        import httpx  # slow to import, and few need it

        settings = self._settings
        form = {"grant_type": "client_credentials"}
        if settings.kafka_oauth_scope:
            form["scope"] = settings.kafka_oauth_scope
        client_id, secret = map(settings.current, ("kafka_oauth_client_id", "kafka_oauth_client_secret"))
        try:
            async with httpx.AsyncClient(timeout=CONNECT_SECONDS - 1) as http:
                response = await http.post(
                    settings.kafka_oauth_url or "",
                    data=form,
                    auth=(quote_plus(client_id), quote_plus(secret)),
                )
            grant = response.raise_for_status().json()
            return str(grant["access_token"]), float(grant.get("expires_in", 60))
        except httpx.HTTPStatusError as error:
            cause = f"HTTP {error.response.status_code}"
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            cause = type(error).__name__
        raise BusError(
            f"TOOLBUS_KAFKA_OAUTH_URL gave no token ({cause}). Check it, and the client id and secret."
        )
