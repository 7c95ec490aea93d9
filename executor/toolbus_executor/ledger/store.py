"""Redis itself: standalone, Sentinel or Cluster, each as a place to run the ledger's script."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any
from urllib.parse import unquote, urlsplit

from hiredis import pack_command
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import SSLConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import CredentialProvider
from redis.exceptions import ConnectionError as ConnectionLost
from redis.exceptions import NoScriptError, RedisClusterException, RedisError

from toolbus_schemas.settings import ExecutorSettings, SettingsError

_PARTS = (
    "shard",
    "records",
    "locks",
    "limits",
    "repeats",
    "writes",
    "claim",
    "finish",
    "builtins",
    "upkeep",
    "main",
)
SCRIPT = "\n".join(files(__package__).joinpath("lua", f"{part}.lua").read_text("utf-8") for part in _PARTS)
TIMEOUT_SECONDS = 2.5
FAILURES = (RedisError, RedisClusterException, OSError)  # a timeout is an OSError
_TLS_FILES = {
    "ssl_ca_certs": "redis_ca_file",
    "ssl_certfile": "redis_cert_file",
    "ssl_keyfile": "redis_key_file",
}


class NoMajority(ConnectionError):
    """The sentinels name no primary. Its cause is the error of one of them, if any failed."""


class Store:
    """One server."""

    shards = 1

    def __init__(self, redis: Any, script: str = SCRIPT) -> None:
        self.redis = redis
        self._script = script
        self._sha = sha1(script.encode()).hexdigest()
        self._idle: deque[Any] = deque()  # used in turn, so that the server closes none for being idle

    async def run(self, prefix: str, arguments: list[bytes], starts_write: bool) -> Any:
        # Two keys that never exist. While a slot moves, Cluster refuses such a command on both nodes;
        # with one key it would run on the new node, which does not have the shard's records yet.
        keys = (2, prefix, f"{prefix}-")
        try:
            return await self._send(("EVALSHA", self._sha, *keys, *arguments))
        except NoScriptError:
            return await self._send(("EVAL", self._script, *keys, *arguments))

    async def recover(self) -> None:
        """Called after a failure, before the next try. The host's name may lead to a new primary by now."""
        for connection in list(self._idle):
            await connection.disconnect(nowait=True)

    async def infos(self) -> list[dict[str, Any]]:
        """INFO of each primary."""
        return [await self.redis.info()]

    async def close(self) -> None:
        await self.redis.aclose()

    async def _send(self, command: tuple[Any, ...]) -> Any:
        """On a connection that is kept, since the pool's checks cost more than a small batch.

        redis-py closes it if a reply is not read to its end, and opens it again at the next command.
        """
        idle = self._idle
        connection = idle.popleft() if idle else await self.redis.connection_pool.get_connection()
        try:
            with suppress(ConnectionLost):  # it may have been closed while it was idle, which is no outage
                return await _exchange(connection, command)
            return await _exchange(connection, command)
        finally:
            idle.append(connection)


async def _exchange(connection: Any, command: tuple[Any, ...]) -> Any:
    await connection.send_packed_command(pack_command(command))
    return await connection.read_response()


class ClusterStore(Store):
    # A tenant's keys share one of these hash tags. They are few so that each can be watched for data loss.
    shards = 64

    def __init__(self, nodes: list[tuple[str, int]], options: dict[str, Any]) -> None:
        startup = [ClusterNode(host, port) for host, port in nodes]
        cluster = RedisCluster(
            startup_nodes=startup, require_full_coverage=False, dynamic_startup_nodes=False, **options
        )
        if options.get("ssl"):
            cluster.nodes_manager.connection_kwargs["connection_class"] = _RenewingConnection
            for node in cluster.nodes_manager.startup_nodes.values():
                node.connection_class = _RenewingConnection
        super().__init__(cluster)

    async def run(self, prefix: str, arguments: list[bytes], starts_write: bool) -> Any:
        try:
            return await super().run(prefix, arguments, starts_write)
        finally:
            # Only its own timeout makes redis-py leave a silent node, and with one it can swallow a cancel.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError

    async def infos(self) -> list[dict[str, Any]]:
        await self.redis.initialize()
        return [await self.redis.info(target_nodes=node) for node in self.redis.get_primaries()]

    async def _send(self, command: tuple[Any, ...]) -> Any:
        return await self.redis.execute_command(*command)


class SentinelStore(Store):
    """A deposed primary takes writes until it is told, so the sentinels confirm each start of a write."""

    def __init__(self, sentinels: list[Redis], name: str, options: dict[str, Any]) -> None:
        super().__init__(Redis(**options))  # until the primary is known
        self._sentinels, self._name, self._options = sentinels, name, options
        self._address: tuple[str, int] | None = None
        self._doubted = True

    async def run(self, prefix: str, arguments: list[bytes], starts_write: bool) -> Any:
        address = await self._connect()
        replies = await super().run(prefix, arguments, starts_write)
        if starts_write and await self._primary() != address:
            raise ConnectionError("the sentinels have chosen another primary")
        return replies

    async def recover(self) -> None:
        self._doubted = True
        await super().recover()

    async def infos(self) -> list[dict[str, Any]]:
        await self._connect()
        return await super().infos()

    async def close(self) -> None:
        for redis in (self.redis, *self._sentinels):
            await redis.aclose()

    async def _connect(self) -> tuple[str, int] | None:
        """Gives the address that `redis` has now. Another batch may change it at the next `await`."""
        if self._doubted:
            host, port = address = await self._primary()
            self._doubted = False
            if address != self._address:
                old, self.redis = self.redis, _server(host, port, self._options)
                self._address, self._idle = address, deque()
                await old.aclose()
        return self._address

    async def _primary(self) -> tuple[str, int]:
        """The address that most sentinels give. Two majorities overlap, so executors cannot disagree."""
        votes: Counter[tuple[str, int]] = Counter()
        cause, error = f"they know no primary named {self._name}", None
        asks = [asyncio.ensure_future(self._ask(sentinel)) for sentinel in self._sentinels]
        for ask in asyncio.as_completed(asks):
            answer = await ask
            if isinstance(answer, Exception):
                cause, error = str(answer) or "no answer", answer
            elif answer:
                address = (answer[0].decode(), int(answer[1]))
                votes[address] += 1
                if votes[address] > len(self._sentinels) / 2:
                    return address
        raise NoMajority(f"no majority of the sentinels answers: {cause}") from error

    async def _ask(self, sentinel: Any) -> Any:
        try:
            async with asyncio.timeout(1):
                return await sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        except FAILURES as error:
            return error


class _RenewingConnection(SSLConnection):
    """Looks at the certificate files at each connect. redis-py's own does so only at its first."""

    def _connection_arguments(self) -> Any:
        # While the old context is held, redis-py hands it out again unless a file has changed.
        _held, self.ssl_context.context = self.ssl_context.context, None
        return super()._connection_arguments()


class _Login(CredentialProvider):
    """Asks for the user and the password at each connect."""

    def __init__(self, current: Callable[[], list[str]], username: str = "", password: str = "") -> None:
        self._current, self._username, self._password = current, username, password

    async def get_credentials_async(self) -> Any:
        username, password = self._current()
        username, password = username or self._username, password or self._password
        if username:
            return username, password
        return (password,) if password else ()


def _server(host: str, port: int, options: dict[str, Any]) -> Redis:
    redis = Redis(host=host, port=port, **options)
    if options.get("ssl"):
        redis.connection_pool.connection_class = _RenewingConnection
    return redis


def open_store(settings: ExecutorSettings) -> Store:
    try:
        return _open_store(settings)
    except SettingsError:
        raise
    except TypeError, ValueError:  # its message may quote a password
        raise SettingsError("TOOLBUS_REDIS has an option after its ? that redis-py does not take.") from None


def _open_store(settings: ExecutorSettings) -> Store:
    url = urlsplit(settings.redis.get_secret_value())
    scheme, _, mode = url.scheme.partition("+")
    credentials, at, servers = url.netloc.rpartition("@")
    addresses = [urlsplit(f"//{server}") for server in servers.split(",")]
    nodes = [(a.hostname or "", a.port or (26379 if mode == "sentinel" else 6379)) for a in addresses]
    # redis-py reads the rest: the credentials, the database number and the query.
    options: dict[str, Any] = dict(
        parse_url(f"{scheme}://{credentials}{at}{'' if mode else url.path}?{url.query}")
    )
    options.pop("connection_class", None)
    in_url = options.pop("username", ""), options.pop("password", "")  # its query may hold them too
    options["credential_provider"] = _Login(settings.redis_login, *in_url)
    if scheme == "rediss":
        # redis-py takes no context. It reads the files as it connects, and its errors name none of them.
        settings.load_tls("redis", options.get("ssl_password", ""))
        options["ssl"] = True
        for option, field in _TLS_FILES.items():
            if path := getattr(settings, field):
                if option in options:
                    raise SettingsError(f"{settings.variable(field)} is set, and so is ?{option}: drop one.")
                options[option] = path
    # The batcher owns retries and timeouts. With its own timeout, redis-py can swallow a cancellation.
    options |= {"retry": Retry(NoBackoff(), 0), "socket_timeout": None, "socket_connect_timeout": 1}

    if mode == "cluster":
        return ClusterStore(nodes, options | {"socket_timeout": TIMEOUT_SECONDS / 2})
    if mode == "sentinel":
        own = options | {"credential_provider": _Login(settings.sentinel_login), "db": 0}
        sentinels = [_server(host, port, own) for host, port in nodes]
        return SentinelStore(sentinels, unquote(url.path.strip("/")), options)
    return Store(_server(*nodes[0], options))
