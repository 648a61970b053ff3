import numpy as np
import pytest

from kernelpost_compiler.reference import scope


@pytest.fixture(autouse=True)
def _suppress_numpy_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["one block", "many blocks"])
def block_size(request, monkeypatch):
    """Small tensors then cross the boundaries that large ones do."""
    if request.param == "many blocks":
        monkeypatch.setattr(scope, "BLOCK_SIZE", 24)
