"""The description of a device, which `/v1/devices` lists and job routing uses.

`model_key` is part of stored queue and tuning keys, so the fields that it hashes keep their names and order.
"""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class DeviceInfo(BaseModel):
    """A device model and its capabilities. Two devices of one model under one driver compare equal."""

    model_config = ConfigDict(frozen=True)

    name: str
    target: Literal["cuda", "opencl"]
    kind: Literal["cpu", "gpu"]
    platform: str = Field(description="`CUDA`, or the OpenCL platform's name.")
    driver: str = Field(description="The driver's version.")
    arch: str | None = Field(default=None, description="CUDA's architecture, such as `sm_90`.")
    compute_units: int
    memory_bytes: int
    native_half: bool = Field(description='Whether `"f16": "native"` works.')
    float64: bool
    subnormals: bool = Field(description="Whether `float32` subnormals are kept.")
    exact_division: bool = Field(description="Whether `float32` division and square root are correctly rounded.")

    @property
    def model_key(self) -> str:
        """The identifier of a set of interchangeable devices, which share a queue and their tuning records."""
        description = self.model_dump_json(exclude={"driver", "memory_bytes"})
        return f"{self.target}-{hashlib.sha256(description.encode()).hexdigest()[:12]}"
