"""The service's settings. Each field's name is public, as a `KERNELPOST_*` variable. No error shows a secret."""

import ipaddress
import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kernelpost_store import Limits

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_STORE_DEFAULTS = Limits()


class ApiKey(NamedTuple):
    name: str
    """The owner of the key's jobs. Two keys may share a name, which allows rotating a secret."""
    secret: SecretStr


class RequestLimits(NamedTuple):
    """The limits that validation enforces. Unlike the settings, they hold no secret and can go to a pool process."""

    spec_bytes: int
    job_bytes: int
    batch_jobs: int
    batch_bytes: int


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KERNELPOST_", env_ignore_empty=True, hide_input_in_errors=True)

    redis: str = Field(default="", repr=False)
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_keys: Annotated[tuple[ApiKey, ...], NoDecode] = ()

    max_spec_bytes: PositiveInt = 256 * KIB
    max_json_bytes: PositiveInt = 16 * MIB
    max_job_bytes: PositiveInt = GIB
    max_batch_jobs: PositiveInt = 2000
    max_batch_bytes: PositiveInt = 64 * MIB
    max_wait_s: PositiveFloat = 600
    body_timeout_s: PositiveFloat = 60
    check_timeout_s: PositiveFloat = 60

    max_queued_jobs: PositiveInt = _STORE_DEFAULTS.queued_jobs
    max_jobs_per_key: PositiveInt = _STORE_DEFAULTS.jobs_per_key
    max_stored_bytes: PositiveInt | None = _STORE_DEFAULTS.stored_bytes
    keep_jobs_s: PositiveFloat = _STORE_DEFAULTS.job_retention_s
    keep_large_tensors_s: PositiveFloat = _STORE_DEFAULTS.large_tensor_retention_s

    @field_validator("api_keys", mode="before")
    @classmethod
    def _parse_api_keys(cls, text: Any) -> Any:
        """Parse `name:secret,name:secret`."""
        if not isinstance(text, str):
            return text
        keys = []
        for position, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
            match = re.fullmatch(r"([\w.@-]{1,64})\s*:\s*([!-~]+)", entry, re.ASCII)
            if not match:
                raise ValueError(
                    f"entry {position} of KERNELPOST_API_KEYS is not `name:secret`, in ASCII without spaces"
                )
            keys.append(ApiKey(match[1], SecretStr(match[2])))
        if len({key.secret for key in keys}) < len(keys):
            raise ValueError("two entries of KERNELPOST_API_KEYS have the same secret")
        return keys

    @model_validator(mode="after")
    def _require_keys_unless_loopback(self) -> Self:
        if not self.api_keys and not is_loopback(self.host):
            raise ValueError(f"to listen on {self.host}, set KERNELPOST_API_KEYS=name:secret")
        return self

    @property
    def request_limits(self) -> RequestLimits:
        return RequestLimits(self.max_spec_bytes, self.max_job_bytes, self.max_batch_jobs, self.max_batch_bytes)

    @property
    def store_limits(self) -> Limits:
        return Limits(
            queued_jobs=self.max_queued_jobs,
            jobs_per_key=self.max_jobs_per_key,
            stored_bytes=self.max_stored_bytes,
            job_retention_s=self.keep_jobs_s,
            large_tensor_retention_s=self.keep_large_tensors_s,
        )
