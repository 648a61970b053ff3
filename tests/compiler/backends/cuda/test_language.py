"""The conversions that the CUDA language spells in PTX."""

import numpy as np
import pytest

from kernelpost_schemas.dtypes import DType


@pytest.mark.parametrize("dtype", [DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2])
def test_every_fp8_value_widens_exactly(cuda, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    actual, expected = cuda.run(f"X: {dtype}[n]; Y = float32(X)", {"X": values})["Y"], values.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), [False, True])
