"""Models of a batch: many jobs with one verdict. A batch succeeds only if every one of its jobs does."""

from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

from kernelpost_schemas.jobs import Job, Status
from kernelpost_schemas.request import JobRequest, StrictModel
from kernelpost_schemas.verification_text import count_unchecked

MAX_NAME_LENGTH = 200


class Case(JobRequest):
    """A job request that expands to one job for each combination of its matrix values."""

    name: str | None = Field(default=None, max_length=MAX_NAME_LENGTH)
    matrix: dict[str, list[Any]] = Field(default_factory=dict, description="Values for any field, or for `sizes.n`.")


class BatchRequest(StrictModel):
    """The body of `POST /v1/batches`."""

    jobs: list[Case] = Field(min_length=1)
    matrix: dict[str, list[Any]] = Field(default_factory=dict, description="Added to the matrix of each of `jobs`.")


class BatchEntry(BaseModel):
    """One job of a batch."""

    name: str = Field(description="The case's name and its matrix values: `softmax[dtype=float16]`.")
    job: Job | None = Field(description="Without inline data and artifacts. Null if it has expired or was deleted.")


class Batch(BaseModel):
    """The current state of a batch, with its jobs in submission order."""

    id: str
    status: Literal["running", "succeeded", "failed"] = Field(description="`succeeded` once every job has.")
    counts: dict[Status, int]
    jobs: list[BatchEntry]

    @computed_field(description="The sum of `verification.outputs.NAME.unbounded` over all jobs.")  # type: ignore[prop-decorator]
    @property
    def unchecked_elements(self) -> int:
        return sum(count_unchecked(entry.job.verification) for entry in self.jobs if entry.job)
