"""Delivers job notifications to all waiting requests of a process through one Redis Pub/Sub channel.

A job records the channels to notify. Each message is a job id, optionally followed by the serialized ended job. Pub/Sub
drops messages during a disconnection, so every waiter is woken after each subscription and reads its job again.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Iterator

import redis.exceptions
from redis.asyncio.connection import AbstractConnection

from kernelpost_store import keys
from kernelpost_store.connection import COMMAND_TIMEOUT_S, RedisConnectionPool

_JOB_ID_LENGTH = 32
_PING_INTERVAL_S = 10
_RECONNECT_DELAY_S = 0.2


class Waiter:
    """One request's wait for notifications about one job."""

    def __init__(self) -> None:
        self._notified = asyncio.Event()
        self._serialized_job = b""

    def notify(self, serialized_job: bytes = b"") -> None:
        self._serialized_job = serialized_job or self._serialized_job
        self._notified.set()

    async def wait(self, timeout_s: float) -> bytes:
        """Wait for a notification or the timeout. Return the serialized ended job, or b"" if none was delivered."""
        try:
            async with asyncio.timeout(timeout_s):
                await self._notified.wait()
        except TimeoutError:
            return b""
        self._notified.clear()
        return self._serialized_job


class Subscriber:
    def __init__(self, redis: RedisConnectionPool) -> None:
        self.channel = keys.NOTIFICATION_CHANNEL_PREFIX + uuid.uuid4().hex[:16]
        self.is_released = False
        """True once `release_waiters` was called. Callers must then stop waiting."""
        self._redis = redis
        self._waiters: dict[str, set[Waiter]] = {}
        self._listener_task: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watch_job(self, job_id: str) -> Iterator[Waiter]:
        """Register a waiter for the job. Enter this before reading the job, so that no notification is missed."""
        if self._listener_task is None:
            self._listener_task = asyncio.create_task(self._listen_forever())
        waiter = Waiter()
        waiters = self._waiters.setdefault(job_id, set())
        waiters.add(waiter)
        try:
            yield waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[job_id]

    def release_waiters(self) -> None:
        """Set `is_released` and wake every waiter."""
        self.is_released = True
        self._notify_all()

    async def close(self) -> None:
        if self._listener_task:
            self._listener_task.cancel()
            await asyncio.wait([self._listener_task])

    def _notify_all(self) -> None:
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.notify()

    async def _listen_forever(self) -> None:
        """Dispatch messages, and reconnect whenever the connection fails."""
        while True:
            connection = self._redis.create_connection()
            try:
                await self._dispatch_messages(connection)
            except redis.exceptions.RedisError, OSError:
                await asyncio.sleep(_RECONNECT_DELAY_S)
            finally:
                await connection.disconnect(nowait=True)

    async def _dispatch_messages(self, connection: AbstractConnection) -> None:
        """Subscribe, and pass each message to its job's waiters. Return if Redis does not respond to a PING."""
        async with asyncio.timeout(COMMAND_TIMEOUT_S):
            await connection.send_command("SUBSCRIBE", self.channel)
            await connection.read_response()
        self._notify_all()
        is_ping_pending = False
        while True:
            message = await connection.read_response(timeout=_PING_INTERVAL_S)
            if message is None and is_ping_pending:
                return
            if is_ping_pending := message is None:
                await connection.send_command("PING")
            elif message[0] == b"message":
                payload = message[2]
                for waiter in self._waiters.get(payload[:_JOB_ID_LENGTH].decode(), ()):
                    waiter.notify(payload[_JOB_ID_LENGTH:])
