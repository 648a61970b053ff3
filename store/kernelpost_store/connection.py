"""Sends commands and Lua scripts to Redis, and translates its failures into `StoreError`s.

A call may be sent twice, after a reconnection or a NOSCRIPT reply, so every command must be idempotent. A connection
returns to the pool only after all its replies were read, so no caller receives another's reply.
"""

import asyncio
import hashlib
import ssl
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import redis.exceptions
from pydantic_core import to_json
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from kernelpost_store.errors import FullError, StoreError, UnavailableError

COMMAND_TIMEOUT_S = 5.0
MAX_CONNECTIONS = 32
# Redis rejects these three scripts at `maxmemory`. All others run with `allow-oom`, because they use only storage that
# is already reserved. Jobs therefore still end and expire while Redis is full.
_ALLOCATING_SCRIPTS = {"submit_jobs", "reserve_tensor_bytes", "register_blob"}

type Argument = str | bytes | memoryview | int


class Command(NamedTuple):
    arguments: Sequence[Argument]
    """The command's name and its arguments."""
    script_source: str | None = None
    """For EVALSHA, the script to load if Redis does not have it."""


@cache
def _read_script(name: str) -> tuple[str, str]:
    """Return the SHA-1 and the source of `lua/NAME.lua`, with `common.lua` prepended."""
    directory = files("kernelpost_store") / "lua"
    flags = "" if name in _ALLOCATING_SCRIPTS else " flags=allow-oom"
    source = f"#!lua{flags}\n" + "".join((directory / f"{stem}.lua").read_text("utf-8") for stem in ("common", name))
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source


def make_script_call(name: str, args: Mapping[str, object], *payloads: Argument) -> Command:
    """Return a call of `lua/NAME.lua`. An entry of `args` that is None is omitted, so the script sees nil."""
    digest, source = _read_script(name)
    present_args = {key: value for key, value in args.items() if value is not None}
    return Command(("EVALSHA", digest, 0, to_json(present_args), *payloads), source)


def make_command(*arguments: Argument) -> Command:
    return Command(arguments)


def to_microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


class RedisConnectionPool:
    """A pool of redis-py connections that sends any sequence of commands and scripts in one round trip.

    It replaces redis-py's client, pool and script loading, which take more CPU time for each call and an additional
    round trip (SCRIPT EXISTS) for each pipeline. `benchmarks.service.redis_client` compares the two.
    """

    def __init__(self, url: str) -> None:
        try:
            self._factory = ConnectionPool.from_url(url, protocol=2, socket_timeout=None, socket_connect_timeout=2)
        except ValueError as error:
            raise UnavailableError(
                "the Redis URL cannot be read", "write it as redis://:PASSWORD@HOST:6379, rediss://... or unix:///PATH"
            ) from error
        self._idle_connections: list[AbstractConnection] = []
        self._connection_semaphore = asyncio.Semaphore(MAX_CONNECTIONS)

    def create_connection(self) -> AbstractConnection:
        """Return a new connection, which connects on first use. The caller must disconnect it."""
        connection: AbstractConnection = self._factory.make_connection()  # type: ignore[no-untyped-call]
        return connection

    async def close(self) -> None:
        """Disconnect the idle connections. The pool remains usable."""
        while self._idle_connections:
            await self._idle_connections.pop().disconnect(nowait=True)

    async def run_script(self, name: str, args: Mapping[str, object], *payloads: Argument) -> Any:
        """Run `lua/NAME.lua` and return its result."""
        return (await self.send_commands(make_script_call(name, args, *payloads)))[0]

    async def send_commands(self, *commands: Command, blocking_s: float = 0) -> list[Any]:
        """Pipeline `commands` and return their replies. `blocking_s` extends the timeout for a blocking command."""
        try:
            async with asyncio.timeout(COMMAND_TIMEOUT_S + blocking_s), self._connection_semaphore:
                if self._idle_connections:
                    try:
                        return await self._send_and_release(self._idle_connections.pop(), commands)
                    except redis.exceptions.ConnectionError, OSError:
                        await self.close()  # If Redis restarted, the other idle connections are broken too.
                return await self._send_and_release(self.create_connection(), commands)
        except (redis.exceptions.RedisError, OSError) as error:
            raise _translate_error(error) from error

    async def _send_and_release(self, connection: AbstractConnection, commands: Sequence[Command]) -> list[Any]:
        """Run `commands`, loading missing scripts. Return `connection` to the pool, or on any error disconnect it."""
        try:
            replies = await _run_pipeline(connection, commands)
            is_script_missing = [isinstance(reply, redis.exceptions.NoScriptError) for reply in replies]
            if any(is_script_missing):
                retries = commands[is_script_missing.index(True) :]
                loads = [make_command("SCRIPT", "LOAD", source) for _, source in retries if source]
                replies[-len(retries) :] = (await _run_pipeline(connection, [*loads, *retries]))[len(loads) :]
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
        except BaseException:
            # A reply may still be in flight, or a failover may have made this server a replica.
            await connection.disconnect(nowait=True)
            raise
        self._idle_connections.append(connection)
        return replies


async def _run_pipeline(connection: AbstractConnection, commands: Sequence[Command]) -> list[Any]:
    """Send `commands` in one write and return their replies. An error reply is returned as an exception object."""
    await connection.send_packed_command(connection.pack_commands([command.arguments for command in commands]))
    replies = []
    for _ in commands:
        try:
            replies.append(await connection.read_response())
        except redis.exceptions.ResponseError as error:
            replies.append(error)
    return replies


def _translate_error(error: Exception) -> StoreError:
    """Return the user-facing error for a redis-py or socket error. It never contains the URL or its password."""
    match error:
        case redis.exceptions.OutOfMemoryError():
            return FullError("Redis is out of memory", "delete finished jobs, or raise Redis's `maxmemory`")
        case redis.exceptions.AuthenticationError() | redis.exceptions.NoPermissionError():
            return UnavailableError("Redis refused the credentials", "give them as redis://USER:PASSWORD@HOST:6379")
        case redis.exceptions.BusyLoadingError():
            return UnavailableError("Redis is still loading its data")
        case redis.exceptions.ResponseError():
            return UnavailableError(f"Redis refused a command: {error}")
        case TimeoutError() | redis.exceptions.TimeoutError():
            return UnavailableError("Redis does not answer")
        case _ if isinstance(error.__context__, ssl.SSLCertVerificationError):
            return UnavailableError("Redis's certificate is not trusted", "add `?ssl_ca_certs=FILE` to the URL")
        case _:
            return UnavailableError("Redis cannot be reached")
