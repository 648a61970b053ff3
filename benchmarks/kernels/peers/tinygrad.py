"""The adapter for tinygrad, which runs on the same OpenCL device and is timed by OpenCL events."""

import contextlib
import importlib.metadata
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Context, Device, GlobalCounters, Tensor, TinyJit, dtypes

from benchmarks.kernels.peers.protocol import (
    SAMPLE_STRIDE,
    CaseDescription,
    NotApplicableError,
    map_inputs,
    save_sample,
)
from benchmarks.kernels.peers.timing import measure_median_ms

_timers: dict[str, Callable[[], float]] = {}
_PROGRAMS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x.clone(),
    "axpy": lambda x, y: 2.5 * x + y,
    "sum": lambda x: x.sum(dtype=dtypes.float32),
    "gelu": lambda x: 0.5 * x * (1 + (x * 0.5**0.5).erf()),
    "swiglu": lambda g, u: g.silu() * u,
    "bias_gelu": lambda x, b, r: (x + b).gelu() + r,
    "stencil": lambda x: 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]),
    "softmax": lambda x: x.softmax(-1, dtype=dtypes.float32).cast(x.dtype),
    "layer_norm": lambda x, g, b: x.layernorm() * g + b,
    "add_rms_norm": lambda x, r, g: (x + r) * ((x + r).square().mean(-1, keepdim=True) + 1e-5).rsqrt() * g,
    "cross_entropy": lambda x, labels: x.sparse_categorical_crossentropy(labels, reduction="none"),
    "column_sum": lambda x: x.sum(0),
    "channel_mean": lambda x: x.mean((0, 2)),
    "transpose": lambda x: x.T,
    "embedding": lambda table, keys: table[keys],
    "matvec": lambda a, x: a @ x,
    "cumsum": lambda x: x.cumsum(1),
    "matmul": lambda a, b: a @ b,
    "linear_relu": lambda x, w, b: (x @ w.T + b).relu(),
    "batched_matmul": lambda a, b: a @ b,
    "conv2d": lambda x, w: x.conv2d(w),
    "concat": lambda a, b: a.cat(b, dim=1),
    "rotary": lambda x, c, s: x * c + (-x.chunk(2, -1)[1]).cat(x.chunk(2, -1)[0], dim=-1) * s,
    "max_pool": lambda x: x.max_pool2d(),
    "channels_last": lambda x: x.transpose(1, 2),
    "column_softmax": lambda x: x.softmax(0, dtype=dtypes.float32).cast(x.dtype),
    "embedding_bag": lambda table, keys: table[keys].sum(1),
    "attention": lambda q, k, v: q.scaled_dot_product_attention(k, v),
}


def get_version() -> str:
    return importlib.metadata.version("tinygrad")


def prepare_case(peer: str, case: CaseDescription, sample_path: str) -> None:
    if (device_name := Device["CL"].device_name.strip()) != case["device_name"]:
        raise NotApplicableError(f"tinygrad uses {device_name}, not {case['device_name']}")
    if case["program"] not in _PROGRAMS:
        raise NotApplicableError(f"there is no tinygrad program for {case['program']}")
    inputs = [
        Tensor(np.array(array).view(f"i{array.itemsize}")).bitcast(getattr(dtypes, array.dtype.name)).contiguous()
        for array in map_inputs(case)
    ]
    Tensor.realize(*inputs)
    program = TinyJit(lambda *tensors: _PROGRAMS[case["program"]](*tensors).contiguous().realize())

    def measure_device_ms() -> float:
        GlobalCounters.reset()
        # tinygrad waits for each kernel and reads its event only at DEBUG >= 2.
        with Context(DEBUG=2), contextlib.redirect_stdout(io.StringIO()):
            program(*inputs)
        return float(1e3 * GlobalCounters.time_sum_s)

    save_sample(sample_path, program(*inputs).flatten()[::SAMPLE_STRIDE].float().numpy())
    _timers[peer] = measure_device_ms


def measure_case(peer: str) -> float:
    return measure_median_ms(_timers[peer])
