"""Clients for the service's tests: `api` without keys, and `red` and `blue` as two owners of `keyed_service`."""

import pytest

from kernelpost_testing.api import ApiClient
from kernelpost_testing.service import running_service

SMALL_LIMITS = {
    "max_spec_bytes": 4096,
    "max_json_bytes": 1 << 20,
    "max_job_bytes": 4 << 20,
    "max_batch_jobs": 8,
    "max_batch_bytes": 1 << 20,
    "max_jobs_per_key": 8,
    "max_stored_bytes": 32 << 20,
    "body_timeout_s": 2,
    "keep_large_tensors_s": 2,
}


@pytest.fixture
def api(service):
    with ApiClient(service.url) as client:
        yield client


@pytest.fixture(scope="session")
def keyed_service():
    """A service with API keys, exactly one worker, and limits that are cheap to exceed."""
    api_keys = "red:red-secret, red:red-spare, blue:blue:secret"
    with running_service(workers=1, api_keys=api_keys, **SMALL_LIMITS) as started_service:
        yield started_service


@pytest.fixture
def red(keyed_service):
    with ApiClient(keyed_service.url, "red-secret") as client:
        yield client


@pytest.fixture
def blue(keyed_service):
    with ApiClient(keyed_service.url, "blue:secret") as client:
        yield client
