"""Stores the best tuning parameters that the `tune` option found, by device model and request.

A tuning affects only speed, so a missing or unreadable one is never an error.
"""

from collections.abc import Mapping

from pydantic_core import from_json, to_json

from kernelpost_store import keys
from kernelpost_store.connection import RedisConnectionPool, make_command
from kernelpost_store.formats import FORMAT_VERSION

_TIME_TO_LIVE_S = 90 * 24 * 3600  # From the last read or write.
_PARAMETERS_FIELD = "knobs"


class Tunings:
    def __init__(self, redis: RedisConnectionPool) -> None:
        self._redis = redis

    async def get(self, model: str, key: str) -> dict[str, int]:
        """Return the tuning parameters, or {} if there are none or a later release stored them in a newer format."""
        command = make_command("GETEX", f"{keys.TUNING_PREFIX}{model}:{key}", "EX", _TIME_TO_LIVE_S)
        (record_json,) = await self._redis.send_commands(command)
        record = from_json(record_json) if record_json else None
        return record[_PARAMETERS_FIELD] if record and record["format"] <= FORMAT_VERSION else {}

    async def put(self, model: str, key: str, tuning_parameters: Mapping[str, int]) -> None:
        """Store the parameters, and increment the generation by which workers invalidate their cached tunings."""
        record_json = to_json({"format": FORMAT_VERSION, _PARAMETERS_FIELD: tuning_parameters})
        await self._redis.send_commands(
            make_command("SET", f"{keys.TUNING_PREFIX}{model}:{key}", record_json, "EX", _TIME_TO_LIVE_S),
            make_command("HINCRBY", keys.COUNTERS, "tunings", 1),
        )
