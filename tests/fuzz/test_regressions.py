"""Minimal reproducers of bugs that the fuzzer found."""

import numpy as np
import pytest

from tests.support.kernels import DeviceHarness

OUT_OF_BOUNDS_SPECS = {
    "an index that the inlined stage does not use": "V: f32[n]; V[i] = A[0]; Y = V[K]",
    "an index that the inlined stage uses in one branch": "V: f32[n]; V[i] = A[i] if A[0] > 9 else 0; Y = V[K]",
    "an index of a hoisted reduction": "V: f32[n]; V[i] = sum(A); Y = V[K]",
}


@pytest.mark.parametrize("name", OUT_OF_BOUNDS_SPECS)
def test_optimization_preserves_an_out_of_bounds_error(backend: DeviceHarness, name: str) -> None:
    diagnostic = backend.run_expecting_error(
        f"A: f32[n]; K: i32[m]; {OUT_OF_BOUNDS_SPECS[name]}", {"A": [1, 2], "K": [0, 5]}
    )
    assert diagnostic.code == "index-out-of-bounds"


def test_long_serial_sum_stays_within_its_error_bound(cpu: DeviceHarness) -> None:
    spec, length = "A: f32[n]; N: i32; total = sum(A[k] for k in range(N))", 1 << 25
    cpu.run(spec, {"A": np.full(length, 0.1, np.float32), "N": length}, verify=True)


def test_load_widened_by_nvrtc_stays_within_its_allocation(cuda: DeviceHarness) -> None:
    spec = "A: f32[n]; B: f32[n]; top = max(A); Y = B * top"
    inputs = dict.fromkeys("AB", np.arange(7))
    assert cuda.run(spec, inputs, tuning={"top.threads": 1})["Y"].tolist() == list(range(0, 42, 6))


def test_product_inside_a_single_iteration_loop(backend: DeviceHarness) -> None:
    spec = "A: f32[n, 1]; Y: f32[n, n]; Y[j, k] = sum(sum(k * A[j, r] for s in range(15)) for r in range(1))"
    column = np.arange(8.0)[:, None]
    assert backend.run(spec, {"A": column})["Y"].tolist() == (15 * column * column.T).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fmod_of_a_subnormal_by_itself_is_signed_zero(device: DeviceHarness, dtype: type[np.floating]) -> None:
    values = np.finfo(dtype).smallest_normal * np.linspace(-1, 1, 32, dtype=dtype)
    result = device.run("A: T[n]; Y = fmod(A, A)", {"A": values}, dtype=dtype.__name__)["Y"]
    assert result.tobytes() == (values * 0).tobytes()


def test_filtered_loops_that_start_at_the_thread_index(device: DeviceHarness) -> None:
    spec = """
    M: bool[m, 2]; A: f32[n]; Y: int64[m]
    Y[i] = argmax(where(sum(1 for r in range(i, 2) if M[r, r] for s in range(n) if r) > 0, A[k], -A[k])
                  for k in range(n))
    outer, inner = Y.split(i, 1)
    Y.bind(outer, "threadIdx.x")
    """
    assert device.run(spec, {"M": np.ones((16, 2)), "A": np.arange(16)})["Y"].tolist() == [15, 15] + [0] * 14
