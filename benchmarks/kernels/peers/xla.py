"""The adapter for XLA, through `jax.jit`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kernels.peers.protocol import (
    SAMPLE_STRIDE,
    CaseDescription,
    NotApplicableError,
    map_inputs,
    save_sample,
)
from benchmarks.kernels.peers.timing import measure_median_ms, measure_wall_ms

_TRACED_CALL_COUNT = 20
_timers: dict[str, Callable[[], float]] = {}


def _to_float32(x: Any) -> Any:
    return x.astype(jnp.float32)


def _apply_layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return (jax.nn.standardize(_to_float32(x), epsilon=1e-5) * gain + bias).astype(x.dtype)


def _apply_add_rms_norm(x: Any, residual: Any, gain: Any) -> Any:
    h = _to_float32(x) + residual
    return (h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-5) * gain).astype(x.dtype)


def _compute_cross_entropy(x: Any, labels: Any) -> Any:
    return (jax.nn.logsumexp(_to_float32(x), -1) - jnp.take_along_axis(x, labels[:, None], 1)[:, 0]).astype(x.dtype)


def _apply_rotary(x: Any, cosines: Any, sines: Any) -> Any:
    first, second = jnp.split(x, 2, -1)
    return x * cosines + jnp.concatenate([-second, first], -1) * sines


_PROGRAMS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: jnp.copy(x),
    "axpy": lambda x, y: 2.5 * x + y,
    "sum": lambda x: x.sum(dtype=jnp.float32),
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "swiglu": lambda g, u: jax.nn.silu(g) * u,
    "bias_gelu": lambda x, b, r: jax.nn.gelu(x + b) + r,
    "stencil": lambda x: 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]),
    "softmax": lambda x: jax.nn.softmax(_to_float32(x)).astype(x.dtype),
    "layer_norm": _apply_layer_norm,
    "add_rms_norm": _apply_add_rms_norm,
    "cross_entropy": _compute_cross_entropy,
    "column_sum": lambda x: x.sum(0),
    "channel_mean": lambda x: x.mean((0, 2)),
    "transpose": lambda x: x.T,
    "embedding": lambda table, keys: table[keys],
    "matvec": lambda a, x: a @ x,
    "cumsum": lambda x: _to_float32(x).cumsum(1).astype(x.dtype),
    "matmul": lambda a, b: a @ b,
    "linear_relu": lambda x, w, b: jax.nn.relu(x @ w.T + b),
    "batched_matmul": lambda a, b: a @ b,
    "conv2d": lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID"),
    "concat": lambda a, b: jnp.concatenate([a, b], 1),
    "rotary": _apply_rotary,
    "max_pool": lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2), (1, 2, 2), "VALID"),
    "channels_last": lambda x: x.mT,
    "column_softmax": lambda x: jax.nn.softmax(_to_float32(x), 0).astype(x.dtype),
    "embedding_bag": lambda table, keys: table[keys].sum(1),
    "scatter_add": lambda table, rows, keys: _to_float32(table).at[keys].add(_to_float32(rows)).astype(table.dtype),
    "column_variance": lambda x: _to_float32(x).var(0).astype(x.dtype),
    "long_cumsum": lambda x: _to_float32(x).cumsum().astype(x.dtype),
    "histogram": lambda keys: jnp.bincount(keys, length=256),
    "matmul_nt": lambda a, b: a @ b.T,
    "matmul_tn": lambda a, b: a.T @ b,
    "matmul_tt": lambda a, b: a.T @ b.T,
    "matmul_gated": lambda x, g, u: jax.nn.silu(x @ g.T) * (x @ u.T),
    "conv2d_nchw": lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"),
    "attention": lambda q, k, v: jax.nn.softmax(_to_float32(q @ k.mT) * q.shape[-1] ** -0.5).astype(v.dtype) @ v,
}


def get_version() -> str:
    return jax.__version__


def _measure_profiled_ms(run: Callable[[], object]) -> float:
    """Return the mean of the summed kernel times of a call. They come from the profiler, as JAX exposes no events."""
    with tempfile.TemporaryDirectory() as directory:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(directory, profiler_options=options):
            for _ in range(_TRACED_CALL_COUNT):
                run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if plane.name.startswith("/device:GPU") for line in plane.lines]
    nanoseconds = sum(event.duration_ns for line in lines if line.name.startswith("Stream") for event in line.events)
    if not nanoseconds:
        raise RuntimeError("the profiler recorded no GPU kernel")
    return float(nanoseconds / 1e6 / _TRACED_CALL_COUNT)


def prepare_case(peer: str, case: CaseDescription, sample_path: str) -> None:
    if case["program"] not in _PROGRAMS:
        raise NotApplicableError(f"there is no JAX program for {case['program']}")
    try:
        device = jax.devices("gpu" if case["on_gpu"] else "cpu")[0]
    except RuntimeError:
        raise NotApplicableError("JAX finds no GPU") from None
    # On a CPU, `device_put` would alias the mapped file without the copy.
    inputs = [jax.device_put(np.array(array), device) for array in map_inputs(case)]
    with jax.default_matmul_precision("highest" if case["dtype"] == "float32" else "default"):
        program = jax.jit(_PROGRAMS[case["program"]]).lower(*inputs).compile()

    def run_program() -> Any:
        return program(*inputs).block_until_ready()

    save_sample(sample_path, np.asarray(run_program()).reshape(-1)[::SAMPLE_STRIDE])
    if case["on_gpu"]:
        _timers[peer] = lambda: _measure_profiled_ms(run_program)
    else:
        _timers[peer] = lambda: measure_median_ms(lambda: measure_wall_ms(run_program))


def measure_case(peer: str) -> float:
    return _timers[peer]()
