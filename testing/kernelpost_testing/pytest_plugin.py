"""The pytest fixtures of this package. No other module here imports pytest."""

from collections.abc import Iterator

import pytest

from kernelpost_testing.service import Service, running_service


@pytest.fixture(scope="session")
def service() -> Iterator[Service]:
    """One service with the default settings, for all tests that do not stop or reconfigure it."""
    with running_service() as shared_service:
        yield shared_service
