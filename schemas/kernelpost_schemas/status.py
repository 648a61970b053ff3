"""Models of the responses of `/v1/devices` and the health checks. They list only devices that have a live worker."""

from typing import Literal

from pydantic import BaseModel, Field

from kernelpost_schemas.devices import DeviceInfo


class LiveDevice(DeviceInfo):
    """A device model with its current load."""

    workers: int = Field(description="Live workers with a device of this model.")
    queued: int = Field(description="Jobs that are queued for those workers.")


class DeviceList(BaseModel):
    """The response of `GET /v1/devices`."""

    devices: list[LiveDevice]
    compiles_cuda: bool = Field(description='Whether a worker has NVRTC, for `"run": false` without a GPU.')


class Health(BaseModel):
    """The response of a passed health check."""

    status: Literal["ok"] = "ok"
