"""Inputs that reach the worst cases of a float function, and its error in ULP against a float64 evaluation."""

import numpy as np

from kernelpost_compiler.ir.ops import GELU_TANH_CUBIC, GELU_TANH_SCALE, OPS, TypeRule

UNARY = [op.name for op in OPS.values() if op.arity == 1 and op.type_rule is TypeRule.FLOAT]
UNARY += ["abs", "floor", "ceil", "trunc", "round"]
BINARY = ["pow", "atan2", "hypot", "fmod", "copysign"]

# The ULPs that a stable formula loses by rounding the argument of its exponential.
CONDITIONING = {
    "gelu": lambda x: 2 * np.clip(x, -40, 0) ** 2,
    "gelu_tanh": lambda x: -4 * GELU_TANH_SCALE * np.clip(x + GELU_TANH_CUBIC * x**3, -500, 0),
}


def make_edge_values(dtype):
    info = np.finfo(dtype)
    values = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 10, 14.5, 128, 149, 150, 2.0**22, 2.0**23, 2.0**24, 2.0**31]
    values += [2.0**52, 2.0**53, 1e10, 1e30, np.pi / 2, np.pi, info.eps, info.smallest_normal, info.max, np.inf, np.nan]
    values += [np.log(info.max), np.log(info.max) + np.log(2), np.log(info.smallest_normal)]
    values = np.array(values, dtype)
    with np.errstate(over="ignore"):
        values = np.concatenate([values, np.nextafter(values, dtype(0)), np.nextafter(values, dtype(np.inf))])
    return np.concatenate([values, -values])


def make_samples(dtype, count, seed=0):
    """Return ordinary values, followed by a shuffled mix of ordinary, huge, tiny and special ones."""
    rng = np.random.default_rng(seed)
    ordinary = np.concatenate([rng.uniform(-limit, limit, count) for limit in (1, 2, 6, 16, 110, 3e4)]).astype(dtype)
    any_bits = np.frombuffer(rng.bytes(2 * count * np.dtype(dtype).itemsize), dtype)
    any_bits = np.where(np.isnan(any_bits), dtype(np.nan), any_bits)
    moderate = np.exp2(rng.uniform(-30, 30, count)) * rng.choice([-1, 1], count)
    near_zeros = rng.integers(-(10**5), 10**5, count) * (np.pi / 2)
    mixed = np.concatenate([ordinary[::3], any_bits, moderate, near_zeros, *[make_edge_values(dtype)] * 4], dtype=dtype)
    return np.concatenate([ordinary, rng.permutation(mixed)])


def compute_ulp_errors(name, actual, *args):
    """Return each error in ULP, minus the allowance for conditioning. A wrong NaN, infinity or zero sign counts as
    infinite.
    """
    info, op = np.finfo(actual.dtype), OPS[name]
    with np.errstate(all="ignore"):
        wide = [arg.astype(np.float64) for arg in args]
        exact = op.numpy(*wide)
        nearest = exact.astype(actual.dtype)
        if not op.ulps:
            exact = nearest.astype(np.float64)
        step = np.spacing(np.minimum(np.abs(exact), np.nextafter(info.max, 0))) * (info.eps / np.finfo(np.float64).eps)
        error = np.abs(actual - exact) / np.maximum(step, info.smallest_subnormal)
        if name in CONDITIONING:
            error -= CONDITIONING[name](wide[0])
        if name in ("silu", "gelu_tanh"):  # a subnormal gate is multiplied by x, and so is its rounding
            error /= np.where(np.abs(exact / wide[0]) < info.smallest_normal, np.abs(wide[0]), 1)
    error[np.isnan(error) | ((actual == 0) & (exact == 0) & (np.signbit(actual) != np.signbit(exact)))] = np.inf
    error[(np.isinf(actual) & (actual == nearest)) | (np.isnan(actual) & np.isnan(exact))] = 0
    return error


def run_functions(harness, names, *args, **fields):
    """Return the result of each function in `names` for `args`, computed by one job."""
    inputs = dict(zip("XY", args, strict=False))
    lines = [f"{name}: {arg.dtype}[n]" for name, arg in inputs.items()]
    lines += [f"of_{name} = {name}({', '.join(inputs)})" for name in names]
    outputs = harness.run("\n".join(lines), inputs, **fields)
    return {name: outputs[f"of_{name}"] for name in names}
