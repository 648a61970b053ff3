"""The workloads written in PyTorch, for timing and for the float64 reference."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.kernels.peers.protocol import CaseDescription

type Program = Callable[..., torch.Tensor]

_BIN_COUNT = 256
_INT4_GROUP_SIZE = 128
_WINDOW_SIZE = 512


def _apply_rotary(x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat([-second, first], -1) * sines


def _multiply_int4(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    nibbles = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, _INT4_GROUP_SIZE)
    return functional.linear(x, ((nibbles.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def _convolve_nhwc(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """The permutations are views, which PyTorch recognizes as its `channels_last` format."""
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)


def _is_in_window(batch: object, head: object, query_index: torch.Tensor, key_index: torch.Tensor) -> torch.Tensor:
    return (key_index <= query_index) & (query_index - key_index < _WINDOW_SIZE)


_attend = functional.scaled_dot_product_attention

_PROGRAMS: dict[str, Program] = {
    "copy": lambda x: x.clone(),
    "axpy": lambda x, y: torch.add(y, x, alpha=2.5),
    "sum": lambda x: x.sum(dtype=torch.promote_types(x.dtype, torch.float32)),
    "gelu": lambda x: functional.gelu(x),
    "swiglu": lambda g, u: functional.silu(g) * u,
    "bias_gelu": lambda x, b, r: functional.gelu(x + b, approximate="tanh") + r,
    "stencil": lambda x: 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x, g, b: functional.layer_norm(x, g.shape, g, b),
    "add_rms_norm": lambda x, r, g: functional.rms_norm(x + r, g.shape, g, 1e-5),
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    "column_sum": lambda x: x.sum(0),
    "channel_mean": lambda x: x.mean((0, 2)),
    "transpose": lambda x: x.T.contiguous(),
    "embedding": lambda table, keys: functional.embedding(keys, table),
    "matvec": lambda a, x: a @ x,
    "cumsum": lambda x: x.cumsum(1),
    "matmul": lambda a, b: a @ b,
    "linear_relu": lambda x, w, b: functional.linear(x, w, b).relu_(),
    "batched_matmul": lambda a, b: a @ b,
    "conv2d": lambda x, w: functional.conv2d(x, w),
    "concat": lambda a, b: torch.cat([a, b], 1),
    "rotary": _apply_rotary,
    "max_pool": lambda x: functional.max_pool2d(x, 2),
    "channels_last": lambda x: x.mT.contiguous(),
    "column_softmax": lambda x: x.softmax(0),
    "embedding_bag": lambda table, keys: functional.embedding_bag(keys, table, mode="sum"),
    "scatter_add": lambda table, rows, keys: table.index_add(0, keys, rows),
    "column_variance": lambda x: x.var(0, correction=0),
    "long_cumsum": lambda x: x.cumsum(0),
    # `bincount` synchronizes with the host. `histc` does not, but it takes integers only on a GPU.
    "histogram": lambda keys: torch.histc(keys if keys.is_cuda else keys.float(), _BIN_COUNT, 0, _BIN_COUNT),
    "matmul_nt": lambda a, b: a @ b.T,
    "matmul_tn": lambda a, b: a.T @ b,
    "matmul_tt": lambda a, b: a.T @ b.T,
    "matmul_int8": lambda a, b: torch._int_mm(a, b.T),
    "matmul_gated": lambda x, g, u: functional.silu(x @ g.T) * (x @ u.T),
    "matmul_int4": _multiply_int4,
    "matmul_experts": lambda x, w, experts: torch.bmm(x, w[experts].mT),
    "conv2d_nchw": lambda x, w: functional.conv2d(x, w, padding=1),
    "conv2d_nhwc": _convolve_nhwc,
    "conv2d_strided": lambda x, w: functional.conv2d(x, w, stride=2, padding=1),
    "conv2d_depthwise": lambda x, w: functional.conv2d(x, w[:, None], padding=1, groups=w.shape[0]),
    # The fused attention kernels require a batch axis.
    "attention": lambda q, k, v: _attend(q[None], k[None], v[None])[0],
    "attention_causal": lambda q, k, v: _attend(q[None], k[None], v[None], is_causal=True)[0],
    "attention_grouped": lambda q, k, v: _attend(q, k, v, enable_gqa=True),
}


def make_program(case: CaseDescription, device: str, *, for_compiler: bool = False) -> Program:
    """Return the program to time. Constants that depend only on the sizes are built here, outside the timing."""
    match case["program"]:
        case "matmul_fp8" | "matmul_fp8_fast":
            scale, is_fast = torch.ones((), device=device), case["program"] == "matmul_fp8_fast"
            return lambda a, b: torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
        case "attention_window" if for_compiler:
            length = case["sizes"]["s"]
            block_mask = create_block_mask(_is_in_window, None, None, length, length, device=device)
            return lambda q, k, v: flex_attention(q[None], k[None], v[None], block_mask=block_mask)
        case "attention_window":
            indices = torch.arange(case["sizes"]["s"], device=device)
            mask = _is_in_window(None, None, indices[:, None], indices)
            return lambda q, k, v: _attend(q[None], k[None], v[None], attn_mask=mask)[0]
        case name:
            return _PROGRAMS[name]


def make_reference_program(case: CaseDescription, device: str) -> Program:
    """Return a program that computes the expected output when its floating-point inputs are float64."""
    match case["program"]:
        case "matmul_fp8" | "matmul_fp8_fast" | "matmul_int8":
            return lambda a, b: a.double() @ b.double().T
        case "histogram":
            return functools.partial(torch.bincount, minlength=_BIN_COUNT)
        case _:
            return make_program(case, device)
