"""cudasim's tests: real PyCUDA and NVRTC, checked against NumPy and ml_dtypes.

`python selftest.py` runs every selftest*.py, and loads the stand-in driver if the machine has no other;
`run [options] -- python selftest.py` tests another device or thread order.
"""

import ctypes
import functools
import itertools
import json
import math
import operator
import os
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver, nvrtc
from numpy.testing import assert_allclose, assert_array_equal

from library import build_library

try:
    libcuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    libcuda = ctypes.CDLL(str(build_library() / "libcuda.so.1"))
import pycuda.driver as cuda

Array = np.ndarray[Any, Any]
HERE = Path(__file__).parent
F16, BF16, E4M3, E5M2 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INTEGER_TYPES = {
    **{np.dtype(f"i{size}"): f"signed {name}" for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long"))},
    **{np.dtype(f"u{size}"): f"unsigned {name}" for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long"))},
}
C_TYPES: dict[np.dtype[Any], str] = INTEGER_TYPES | {
    np.dtype(dtype): name
    for dtype, name in {
        "?": "bool", "f4": "float", "f8": "double", F16: "__half", BF16: "__nv_bfloat16",
        E4M3: "__nv_fp8_e4m3", E5M2: "__nv_fp8_e5m2",
    }.items()
}  # fmt: skip
POISON = 0x7FFB7FFB
ALL_F16 = np.arange(65536, dtype="u2").view(F16)
ALL_BF16 = np.arange(65536, dtype="u2").view(BF16)
rng = np.random.default_rng(0)
i32 = np.int32

cuda.init()
CC = int("{}{}".format(*cuda.Device(0).compute_capability()))


def require_cc(cc: int) -> pytest.MarkDecorator:
    """Return a mark that skips a test on a device below compute capability `cc` (90 for 9.0)."""
    return pytest.mark.skipif(cc > CC, reason=f"needs compute capability {cc / 10}")


@pytest.fixture(autouse=True, scope="module")
def context() -> Iterator[None]:
    primary = cuda.Device(0).retain_primary_context()
    primary.push()
    with np.errstate(all="ignore"):
        yield
    primary.pop()


def compile_source(source: str, *options: str, cubin: bool = False, target_suffix: str = "") -> bytes:
    (header, *_) = (h for entry in sys.path for h in Path(entry).glob("nvidia/*/include/cuda_fp16.h"))
    flags = [f"-arch={'sm' if cubin else 'compute'}_{CC}{target_suffix}", f"-I{header.parent}", *options]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])

    def get_program_output(output_name: str) -> bytes:
        buffer = b" " * getattr(nvrtc, f"nvrtcGet{output_name}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{output_name}")(program, buffer)
        return bytes(buffer)

    assert not status, get_program_output("ProgramLog").decode()
    return get_program_output("CUBIN" if cubin else "PTX")


@functools.cache
def compile_test_kernels() -> bytes:
    return compile_source((HERE / "selftest.cu").read_text(), "-lineinfo")


@functools.cache
def load_test_kernels() -> Any:
    return cuda.module_from_buffer(compile_test_kernels())


def launch_with_arrays(
    name: str, grid: tuple[int, ...], block: tuple[int, ...], *args: Any, module: Any = None, **launch_options: Any
) -> None:
    """Launch the kernel `name`. NumPy arrays among `args` are copied to the device and back."""
    copied = [cuda.InOut(a.view("u1")) if isinstance(a, np.ndarray) else a for a in args]
    (module or load_test_kernels()).get_function(name)(
        *copied, grid=(*grid, 1, 1)[:3], block=(*block, 1, 1)[:3], **launch_options
    )


def evaluate_expressions(cases: list[tuple[str, Any]], *inputs: Array, options: tuple[str, ...] = ()) -> list[Array]:
    """Evaluate each (C++ expression, result dtype) of `cases` on the device, for the elements a, b, c of `inputs`."""
    outputs = [np.zeros(len(inputs[0]), dtype) for _, dtype in cases]
    arrays = [*map(np.ascontiguousarray, inputs), *outputs]
    params = ", ".join(f"{C_TYPES[array.dtype]} *p{i}" for i, array in enumerate(arrays))
    body = "".join(f"auto {'abc'[i]} = p{i}[i];" for i in range(len(inputs)))
    body += "".join(f"p{i}[i] = {expression};\n" for i, (expression, _) in enumerate(cases, len(inputs)))
    source = f"""extern "C" __global__ void k({params}) {{
        int i = blockIdx.x * 128 + threadIdx.x; if (i >= {len(inputs[0])}) return; {body} }}"""
    narrow = "__half" in source or "__nv_" in source
    headers = "".join(f"#include <cuda_{name}.h>\n" for name in ("fp16", "bf16", "fp8") if narrow)
    module = cuda.module_from_buffer(compile_source(headers + source, *options))
    launch_with_arrays("k", (len(inputs[0]) // 128 + 1,), (128,), *arrays, module=module)
    return outputs


def assert_expressions(
    expected: dict[str, Array], *inputs: Array, ulps: int = 0, options: tuple[str, ...] = ()
) -> None:
    """Assert that each expression in `expected` gives its array, bit for bit or within `ulps`. All NaNs are equal."""
    results = evaluate_expressions(
        [(e, expected_values.dtype) for e, expected_values in expected.items()], *inputs, options=options
    )
    for (expression, expected_values), actual in zip(expected.items(), results, strict=True):
        distance = np.abs(actual.view(f"i{actual.itemsize}").astype("i8") - expected_values.view(f"i{actual.itemsize}"))
        is_correct = np.where(
            (actual != actual) | (expected_values != expected_values),
            (actual != actual) & (expected_values != expected_values),
            distance.view("u8") <= ulps,
        )
        indices = np.flatnonzero(~is_correct & ~((actual == expected_values) & (ulps > 0)))
        assert not len(indices), (
            f"{expression} of {[x[indices] for x in inputs]} gave {actual[indices]}, not {expected_values[indices]}"
        )


def round_to(exact: Array, dtype: Any, mode: str = "rn") -> Array:
    """Round `exact`, which may hold Fractions, to `dtype` once, by selecting one of its two neighbours."""
    near = exact.astype("f8").astype(dtype)
    wide = np.vectorize(Fraction, otypes="O") if exact.dtype == object else lambda x: x.astype("f8").astype("g")
    limit = ml_dtypes.finfo(dtype).max
    start = np.where(np.isinf(near) & np.isfinite(exact.astype("f8")), np.copysign(limit, near), near).astype(dtype)
    low = np.where(wide(start) > exact, np.nextafter(start, dtype(-np.inf)), start)
    high = np.where(wide(start) < exact, np.nextafter(start, dtype(np.inf)), start)
    if mode == "rn":
        overflow_bound = 2.0 ** min(ml_dtypes.finfo(dtype).maxexp, 1023)
        below, above = (
            abs(exact - wide(np.clip(x.astype("f8"), -overflow_bound, overflow_bound))) for x in (low, high)
        )
        up = (above < below) | ((above == below) & (low.view(f"u{low.itemsize}") % 2 == 1))
    else:
        up = {"ru": True, "rd": False, "rz": exact < 0}[mode]
    return np.where(up, high, low).astype(dtype)


def make_rounding_boundaries(values: Array, dtype: str) -> Array:
    """Return `values`, the midpoints between them, and the `dtype` numbers on both sides of each."""
    finite = np.unique(values.astype("f8")[np.isfinite(values.astype("f8"))])
    points = np.concatenate([values.astype("f8"), (finite[1:] + finite[:-1]) / 2, [65520, 1e38, -1e-44]]).astype(dtype)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def make_random_bits(dtype: Any, count: int = 4000) -> Array:
    """Return `count` random bit patterns of `dtype`, of all magnitudes and including the integer extremes."""
    size = np.dtype(dtype).itemsize
    bits = rng.integers(0, 256, count * size, "u1").view(f"i{size}")
    bits[::2] >>= rng.integers(0, 8 * size, count // 2).astype(bits.dtype)
    bits[::7] = rng.choice(
        np.array([0, 1, -1, np.iinfo(bits.dtype).min, np.iinfo(bits.dtype).max], bits.dtype), len(bits[::7])
    )
    return bits.view(dtype)


def format_inline_asm(instruction: str, result: str, *operands: str) -> str:
    """Return a C++ expression that runs the PTX `instruction`. Each of `operands` is "constraint:value"."""
    type_ = {"r": "unsigned", "l": "unsigned long", "h": "unsigned short", "f": "float"}[result]
    inputs = ", ".join('"{}"({})'.format(*operand.split(":", 1)) for operand in operands)
    text = (
        instruction if ";" in instruction else f"{instruction} {', '.join(f'%{i}' for i in range(len(operands) + 1))};"
    )
    return f'[&] {{ {type_} r; asm("{text}" : "=&{result}"(r) : {inputs}); return r; }}()'


# Numbers

MODES = ("rn", "rz", "rd", "ru")
TO_INTEGRAL = dict(zip(MODES, (np.rint, np.trunc, np.floor, np.ceil), strict=True))


@pytest.mark.parametrize(("values", "name"), [(ALL_F16, "half"), (ALL_BF16, "bfloat16")], ids=["f16", "bf16"])
def test_every_half_value_converts(values: Array, name: str) -> None:
    wide = values.astype("f8")
    expected = {f"__{name}2float(a)": wide.astype("f4"), "(double)(float)a": wide}
    for (mode, integral), (short, dtype) in itertools.product(
        TO_INTEGRAL.items(), {"short": "i2", "uint": "u4", "ll": "i8"}.items()
    ):
        info = np.iinfo(dtype)
        clamped = np.clip(integral(wide).astype("g"), info.min, info.max)
        expected[f"__{name}2{short}_{mode}(a)"] = np.where(wide != wide, info.min * (short == "ll"), clamped).astype(
            dtype
        )
    assert_expressions(expected, values)


@pytest.mark.parametrize(("values", "name"), [(ALL_F16, "half"), (ALL_BF16, "bfloat16")], ids=["f16", "bf16"])
def test_narrowing_rounds_once(values: Array, name: str) -> None:
    dtype = values.dtype.type
    floats, doubles, longs = (
        make_rounding_boundaries(values, "f4"),
        make_rounding_boundaries(values, "f8"),
        make_random_bits("i8"),
    )
    expected = {f"__float2{name}_{mode}(a)": round_to(floats, dtype, mode) for mode in MODES}
    assert_array_equal(expected[f"__float2{name}_rn(a)"].astype("f4"), floats.astype(dtype).astype("f4"))
    expected[f"__floats2{name}2_rn(1, a).y"] = floats.astype(dtype)
    assert_expressions(expected, floats)
    assert_expressions({f"__double2{name}(a)": round_to(doubles, dtype)}, doubles)
    longs[:2] = 2**62 + 2**54 + 1, 2**62 + 2**54
    assert_expressions({f"__ll2{name}_{mode}(a)": round_to(longs.astype("g"), dtype, mode) for mode in MODES}, longs)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8(dtype: Any) -> None:
    name, limit, all_values = (
        C_TYPES[np.dtype(dtype)],
        float(ml_dtypes.finfo(dtype).max),
        np.arange(256, dtype="u1").view(dtype),
    )
    assert_expressions(
        {"(float)a": all_values.astype("f4"), "(__half)a": all_values.astype("f4").astype(F16)}, all_values
    )
    for values in (ALL_F16, ALL_BF16, make_rounding_boundaries(all_values, "f4")):
        assert_expressions({f"{name}(a)": np.clip(values.astype("f4"), -limit, limit).astype(dtype)}, values)


def test_wide_conversions() -> None:
    for name, values in (
        ("ll", make_random_bits("i8")),
        ("ull", make_random_bits("u8")),
        ("int", make_random_bits("i4")),
    ):
        targets = {"float": np.float32} | ({} if name == "int" else {"double": np.float64})
        assert_expressions(
            {f"__{name}2{to}_{m}(a)": round_to(values.astype("g"), t, m) for to, t in targets.items() for m in MODES},
            values,
        )
    doubles = np.concatenate([make_random_bits("f8"), make_random_bits("f4").astype("f8") * 1.0000001])
    expected = {f"__double2float_{mode}(a)": round_to(doubles, np.float32, mode) for mode in MODES}
    expected["__double2int_rz(a)"] = np.where(
        doubles != doubles, -(2**31), np.clip(doubles, -(2**31), 2**31 - 1)
    ).astype("i4")
    assert_expressions(expected | {"(bool)a": doubles != 0}, doubles)


def vectorize_function(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes="d")


MATH: dict[str, Callable[[Array], Array]] = {
    **{
        name: getattr(np, name)
        for name in [
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log10",
            "log1p",
            "cbrt",
        ]
    },
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "erf": vectorize_function(math.erf),
    "erfc": vectorize_function(math.erfc),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
EXACT_MATH = {"sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint, "fabs": np.abs}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_math_library(dtype: str) -> None:
    a = np.concatenate([ALL_F16.astype(dtype), make_random_bits(dtype)])  # large arguments take sin's slow path
    a = np.where(a != a, np.nan, a).astype(dtype)
    b, x = rng.permutation(a), a.astype("f8")
    approximate = {f"{name}(a)": f(x) for name, f in MATH.items()}
    approximate |= {"pow(a, b)": x ** b.astype("f8"), "atan2(a, b)": np.arctan2(x, b), "hypot(a, b)": np.hypot(x, b)}
    assert_expressions({e: expected_values.astype(dtype) for e, expected_values in approximate.items()}, a, b, ulps=5)
    exact = {f"{name}(a)": f(a) for name, f in EXACT_MATH.items()}
    exact |= {"fmod(a, b)": np.fmod(a, b), "a / b": a / b, "1 / a": 1 / a, "copysign(a, b)": np.copysign(a, b)}
    exact |= {
        "isnan(a)": np.isnan(a),
        "isinf(a)": np.isinf(a),
        "a <= b": a <= b,
        "!(a < b)": ~(a < b),
        "a != b": a != b,
    }
    assert_expressions(exact, a, b)
    assert_expressions({"fmax(a, b)": np.fmax(a, b), "fmin(a, b)": np.fmin(a, b)}, a, b, ulps=1)


@require_cc(53)
@pytest.mark.parametrize("a", [ALL_F16, ALL_BF16], ids=["f16", "bf16"])
def test_half_arithmetic(a: Array) -> None:
    dtype, b = a.dtype.type, rng.permutation(a)
    x, y = a.astype("f8"), b.astype("f8")
    pair = f"make_{'half' if dtype is F16 else 'bfloat16'}2"
    exact = {"a + b": x + y, "a - b": x - y, "a * b": x * y, "-a": -x, "__habs(a)": abs(x), "hfloor(a)": np.floor(x)}
    exact |= {f"__hmul2({pair}(b, a), {pair}(a, a)).y": x * x, f"__hlt2({pair}(b, a), {pair}(a, b)).x": 1.0 * (y < x)}
    exact |= {"__hadd_sat(a, b)": np.nan_to_num(np.clip(x + y, 0, 1)) + 0, "__hmax(a, b)": np.fmax(x.astype(dtype), y)}
    assert_expressions(
        {e: round_to(expected_values, dtype) for e, expected_values in exact.items()} | {"a >= b": x >= y}, a, b
    )
    names = ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "rsqrt", "sqrt")
    assert_expressions({f"h{name}(a)": round_to((MATH | EXACT_MATH)[name](x), dtype) for name in names}, a, ulps=1)


def convert_to_fractions(values: Array) -> Array:
    return np.array([Fraction(float(value)) for value in values])


@require_cc(80)
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_half_fma_rounds_once(dtype: Any) -> None:
    a, b = (1 + rng.integers(0, 64, (2, 3000)) / 64).astype(dtype)  # many products are ties
    c = (rng.choice([-1, 1], 3000) * 2.0 ** rng.integers(-24 if dtype is F16 else -120, 0, 3000)).astype(dtype)
    assert_expressions(
        {
            "__hfma(a, b, c)": round_to(
                convert_to_fractions(a) * convert_to_fractions(b) + convert_to_fractions(c), dtype
            )
        },
        a,
        b,
        c,
    )


@pytest.mark.parametrize(("dtype", "prefix"), [(np.float32, "f"), (np.float64, "d")])
def test_directed_rounding(dtype: Any, prefix: str) -> None:
    a, b, c = rng.normal(size=(3, 300)).astype(dtype)
    x, y, z = map(convert_to_fractions, (a, b, c))
    fma = "__fmaf_{}(a, b, c)" if prefix == "f" else "__fma_{}(a, b, c)"
    exact = {
        f"__{prefix}{name}_{{}}(a, b)": v
        for name, v in {"add": x + y, "sub": x - y, "mul": x * y, "div": x / y}.items()
    }
    exact |= {fma: x * y + z, f"__{prefix}rcp_{{}}(a)": 1 / x}
    assert_expressions({e.format(mode): round_to(v, dtype, mode) for e, v in exact.items() for mode in MODES}, a, b, c)


def test_flush_saturate_and_fast_math() -> None:
    def flush_subnormals(x: Array) -> Array:
        return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x).astype("f4")

    a, b = make_random_bits("f4"), make_random_bits("f4")
    expected = {
        "a + b": flush_subnormals(flush_subnormals(a) + flush_subnormals(b)),
        "__saturatef(a)": np.nan_to_num(np.clip(flush_subnormals(a), 0, 1)) + 0,
    }
    assert_expressions(expected, a, b, options=("--ftz=true",))
    a = np.linspace(0.1, 1.4, 1000, dtype="f4")
    fast = {f"{name}(a)": MATH[name](a) for name in ("sin", "cos", "exp", "tanh", "rsqrt")}
    assert_expressions(fast | {"3 / a": 3 / a}, a, ulps=256, options=("--use_fast_math",))


@require_cc(90)
@pytest.mark.parametrize(("dtype", "name"), [(F16, "f16"), (BF16, "bf16")])
def test_approximate_half_functions(dtype: Any, name: str) -> None:
    values = np.linspace(-8, 8, 512).astype(dtype)
    for instruction, function in {f"ex2.approx{'.ftz' * (dtype is BF16)}": np.exp2, "tanh.approx": np.tanh}.items():
        expected = round_to(function(values.astype("f8")), dtype)
        assert_expressions(
            {format_inline_asm(f"{instruction}.{name}", "h", "h:a"): expected.view("u2")}, values.view("u2")
        )
        assert_expressions(
            {format_inline_asm(f"{instruction}.{name}x2", "r", "r:a"): expected.view("u4")}, values.view("u4")
        )


@pytest.mark.parametrize("dtype", INTEGER_TYPES, ids=str)
def test_integers(dtype: np.dtype[Any]) -> None:
    a, b = make_random_bits(dtype), make_random_bits(dtype)
    b[(b == 0) | (b.astype("i8") == -1)] = 3
    count = b & (8 * dtype.itemsize - 1)
    operators = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "|": "or_", "^": "xor", "<": "lt", ">=": "ge"}
    expected = {f"a {symbol} b": getattr(operator, name)(a, b) for symbol, name in operators.items()}
    expected |= {"a % b": np.fmod(a, b), "a / b": (a - np.fmod(a, b)) // b, "a / 7": (a - np.fmod(a, 7)) // 7, "~a": ~a}
    expected |= {"a << (b & 8 * sizeof a - 1)": a << count, "a >> (b & 8 * sizeof a - 1)": a >> count}
    expected |= {"a < b ? a : b": np.minimum(a, b), "a < 0 ? -a : a": abs(a)}
    expected |= {f"({name})a": a.astype(to) for to, name in C_TYPES.items() if "__" not in name}
    assert_expressions(expected, a, b)


def test_bit_operations() -> None:
    def sign_extend(x: int, bits: int = 32) -> int:
        return (x + 2**bits // 2) % 2**bits - 2**bits // 2

    def permute(a: int, b: int, c: int) -> int:
        selected_bytes = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
        return sum((255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(selected_bytes))

    def dot(a: int, b: int) -> int:
        return sum(sign_extend(a >> s, 8) * sign_extend(b >> s, 8) for s in (0, 8, 16, 24))

    abc, field = ("r:a", "r:b", "r:c"), ("r:b & 63", "r:c & 63")
    carries = "{ .reg .u32 t; add.cc.u32 t, %1, %2; madc.lo.cc.u32 t, %1, %2, %3; addc.u32 %0, 0, 0; }"
    cases: dict[str, Callable[[int, int, int], int]] = {
        "__popc(a)": lambda a, b, c: a.bit_count(),
        "__clz(a)": lambda a, b, c: 32 - a.bit_length(),
        "__ffsll((long)a << 20)": lambda a, b, c: ((a & -a) << 20).bit_length(),
        "__brev(a)": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
        "__mulhi(a, b)": lambda a, b, c: sign_extend(a) * sign_extend(b) >> 32,
        "__umul64hi((long)a << 32 | b, (long)c << 31)": lambda a, b, c: (a << 32 | b) * (c << 31) >> 64,
        "__mul24(a, b)": lambda a, b, c: sign_extend(a, 24) * sign_extend(b, 24),
        "__usad(a, b, c)": lambda a, b, c: abs(a - b) + c,
        "__funnelshift_l(a, b, c)": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
        "__funnelshift_rc(a, b, c)": lambda a, b, c: (b << 32 | a) >> min(c, 32),
        "__vmaxs2(a, b) >> 16": lambda a, b, c: max(sign_extend(a >> 16, 16), sign_extend(b >> 16, 16)) % 65536,
        format_inline_asm("prmt.b32", "r", *abc): permute,
        format_inline_asm("prmt.b32.f4e", "r", *abc): lambda a, b, c: (b << 32 | a) >> 8 * (c % 4),
        format_inline_asm("lop3.b32", "r", *abc, "n:0xca"): lambda a, b, c: a & b | ~a & c,
        format_inline_asm("shr.s32", "r", *abc[:2]): lambda a, b, c: sign_extend(a) >> b,
        format_inline_asm("bfind.s32", "r", "r:a"): lambda a, b, c: (
            max(sign_extend(a), ~sign_extend(a)).bit_length() - 1
        ),
        format_inline_asm("bfe.u32", "r", "r:a", *field): lambda a, b, c: (a >> b % 64) % 2 ** (c % 64),
        format_inline_asm("bfe.s32", "r", "r:a", *field): lambda a, b, c: sign_extend(sign_extend(a) >> b % 64, c % 64),
        format_inline_asm("bfi.b32", "r", "r:a", "r:0", *field): lambda a, b, c: a % 2 ** (c % 64) << b % 64,
        format_inline_asm("add.sat.s32", "r", *abc[:2]): lambda a, b, c: min(
            max(sign_extend(a) + sign_extend(b), -(2**31)), 2**31 - 1
        ),
        format_inline_asm("cvt.sat.s8.s32", "r", "r:a"): lambda a, b, c: min(max(sign_extend(a), -128), 127),
        format_inline_asm(carries, "r", *abc): lambda a, b, c: (a * b % 2**32 + c + (a + b >> 32)) >> 32,
        format_inline_asm("{ .reg .u32 t; sub.cc.u32 t, %1, %2; subc.u32 %0, %3, 0; }", "r", *abc): lambda a, b, c: (
            c - (a < b)
        ),
    }
    if CC >= 75:
        cases |= {
            "__dp4a((int)a, (int)b, (int)c)": lambda a, b, c: c + dot(a, b),
            format_inline_asm("bmsk.clamp.b32", "r", *field): lambda a, b, c: 2 ** (c % 64) - 1 << b % 64,
            format_inline_asm("szext.wrap.s32", "r", *abc[:2]): lambda a, b, c: sign_extend(a, b % 32),
        }  # fmt: skip
    inputs = [make_random_bits("u4", 1000) for _ in range(3)]
    rows = list(zip(*(x.tolist() for x in inputs), strict=True))
    assert_expressions({e: np.array([f(*row) % 2**32 for row in rows], "u4") for e, f in cases.items()}, *inputs)


# Kernel families


def test_vector_access_and_gather() -> None:
    a, b, out = rng.integers(-9, 9, (64, 4)).astype("f4"), rng.integers(0, 65536, (64, 2), "u2"), np.zeros((64, 2))
    launch_with_arrays("vectors", (2,), (32,), a, b, out)
    assert_array_equal(out, np.stack([a[:, 0] * a[:, 1], a[:, 2] - a[:, 3]], 1) + b)
    table, ids, rows = rng.integers(-128, 128, (50, 37), "i1"), rng.integers(-50, 50, 20), np.zeros((20, 37), "i8")
    launch_with_arrays("gather", (20,), (16,), table, ids, np.int64(50), i32(37), rows)
    assert_array_equal(rows, table[ids])


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_reduction_and_softmax(threads: int) -> None:
    x, sums = rng.integers(-(2**50), 2**50, (5, 1500)), np.zeros(5, "i8")
    launch_with_arrays("row_sums", (5,), (threads,), x, i32(1500), sums)
    assert_array_equal(sums, x.sum(1))
    logits, out = rng.normal(size=(5, 1500)).astype(F16), np.zeros((5, 1500), "f4")
    launch_with_arrays("softmax", (5,), (threads,), logits, i32(1500), out, shared=6000)
    weights = np.exp(logits.astype("f8"))
    assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_warp_collectives() -> None:
    x, out, i = rng.integers(-99, 99, 64, "i4"), np.zeros((64, 10), "i4"), np.arange(64)
    launch_with_arrays("warp_collectives", (1,), (64,), x, out)
    columns = [
        x.reshape(8, 8).cumsum(1).ravel(),
        x[i // 16 * 16 + 3],
        x[np.where(i % 4 == 0, i + 3, i)],
        np.packbits(x > 0, bitorder="little").view("i4").repeat(32),
        1,
        (x > 0).sum(),
        x[i ^ np.where(i % 32 < 8, 1, 2)],
        i % 2 * -0x55555556,
        *([x.reshape(2, 32).min(1).repeat(32), (15 << i % 32 // 4 * 4).astype("i4")] if CC >= 80 else []),
    ]
    for actual, expected_values in zip(out.T, columns, strict=False):
        assert_array_equal(actual, expected_values)


def test_named_barrier_and_early_exit() -> None:
    launch_with_arrays("named_barrier", (1,), (96,), out := np.zeros(32, "i4"))
    assert out.tolist() == list(range(32, 64))


def test_atomics() -> None:
    x, bins, total, low = rng.integers(-99, 99, 512, "i4"), np.zeros(9, "i4"), np.zeros(1, "f4"), np.zeros(1, "i8")
    launch_with_arrays("atomics", (4,), (128,), x, bins, total, low)
    assert (bins.tolist(), total[0], low[0]) == ([*np.bincount(x & 7), 1024], x.sum(), x.min())


@require_cc(90)
@pytest.mark.parametrize(
    ("form", "dtype", "register_count", "reduction"),
    [("add.noftz.f16x2", F16, 1, np.add), ("add.noftz.bf16x2", BF16, 1, np.add), ("add.v4.f32", "f4", 4, np.add),
     ("add.noftz.v4.bf16x2", BF16, 4, np.add), ("add.noftz.v8.f16", F16, 8, np.add),
     ("max.noftz.v2.f16x2", F16, 2, np.maximum), ("min.noftz.v4.bf16", BF16, 4, np.minimum)],
)  # fmt: skip
def test_vector_atomics(form: str, dtype: Any, register_count: int, reduction: np.ufunc) -> None:
    is_packed = form.endswith("x2")
    type_, constraint = ("int", "r") if is_packed else ("float", "f") if dtype == "f4" else ("short", "h")
    vector = ", ".join(f"%{i + 1}" for i in range(register_count))
    operands = ", ".join(f'"{constraint}"(x[threadIdx.x * {register_count} + {i}])' for i in range(register_count))
    source = f"""extern "C" __global__ void k({type_} *x, void *total) {{
        asm volatile("red.global.{form} [%0], {f"{{{vector}}}" if ".v" in form else vector};"
                     :: "l"(total), {operands} : "memory"); }}"""
    values = rng.integers(-7, 8, (33, register_count * (1 + is_packed)))
    total, module = values[32].astype(dtype), cuda.module_from_buffer(compile_source(source))
    launch_with_arrays("k", (1,), (32,), values.astype(dtype), total, module=module)
    assert_array_equal(total.astype("f4"), reduction.reduce(values))


def test_tiled_matmul() -> None:
    a, b, c = rng.random((45, 70), "f4"), rng.random((70, 33), "f4"), np.zeros((45, 33), "f4")
    launch_with_arrays("tiled_matmul", (3, 3), (16, 16), a, b, c, i32(45), i32(33), i32(70))
    assert_allclose(c, a @ b, rtol=1e-5)


def test_convolution() -> None:
    x, weights, out = rng.random((3, 9, 21), "f4"), rng.random((4, 3, 3, 3), "f4"), np.zeros((4, 9, 21), "f4")
    cuda.memcpy_htod(load_test_kernels().get_global("filter")[0], weights)
    launch_with_arrays("convolve", (1, 9, 4), (21,), x, out, i32(9), i32(21))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    assert_allclose(out, np.einsum("chwij,ocij->ohw", windows, weights), rtol=1e-5)


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimised", "debug"])
def test_calls_structs_and_generic_pointers(options: tuple[str, ...]) -> None:
    module = cuda.module_from_buffer(compile_source((HERE / "selftest.cu").read_text(), *options))
    out, sizes = cuda.mem_alloc(160), [10, 20, 30, 40, 50]
    values = [struct.pack("b", 2), struct.pack("5id", *sizes, 0.5), struct.pack("P", int(out))]
    function = ctypes.c_void_p()
    assert libcuda.cuModuleLoadData(ctypes.byref(handle := ctypes.c_void_p()), compile_test_kernels()) == 0
    assert libcuda.cuModuleGetFunction(ctypes.byref(function), handle, b"calls") == 0
    fibonacci = [1, 2, 3, 5, 8, 13, 21, 34]
    expected = [
        fibonacci,
        [0, 103, 7, 9, 103, 7, 18, 103],
        [s + 5 for s in sizes * 2][:8],
        [s // 2 for s in sizes * 2][:8],
    ]
    expected.append([13, 1, 107, 2, 2, 39, -1, -1])
    assert libcuda.cuLaunchKernel(function, 1, 1, 1, 8, 1, 1, 0, None, (ctypes.c_char_p * 3)(*values), None) == 0
    assert cuda.from_device(out, (8, 5), "i4").T.tolist() == expected
    cuda.memset_d8(out, 0, 160)
    module.get_function("calls").prepare("b7x32sP").prepared_call((1, 1), (8, 1, 1), 2, values[1], out)
    assert cuda.from_device(out, (8, 5), "i4").T.tolist() == expected


def test_printf(capfd: pytest.CaptureFixture[str]) -> None:
    launch_with_arrays("print_formats", (1,), (1,))
    cuda.Context.synchronize()
    assert capfd.readouterr().out == f"5% of 2.50 {2**40}\n"


@require_cc(80)
def test_pipelined_tensor_core_matmul() -> None:
    a, b, c = rng.random((64, 104)).astype(F16), rng.random((104, 96)).astype(F16), np.zeros((64, 96), "f4")
    launch_with_arrays("tensor_matmul", (3, 2), (128,), a, b, c, i32(96), i32(104))
    assert_allclose(c, a.astype("f8") @ b.astype("f8"), rtol=1e-5)


def run_on_warp(instruction: str, inputs: Array, outputs: int, tile: Array | None = None) -> Array:
    """Run `instruction` on one warp, and return each lane's `outputs` result registers.

    Lane l's operands are those registers, then inputs[l], then the address of row l of a shared copy of `tile`.
    """
    operands = ", ".join(f'"=&r"(out[l * {outputs} + {i}])' for i in range(outputs)) + " : "
    operands += ", ".join([*(f'"r"(in[l * {inputs.shape[1]} + {i}])' for i in range(inputs.shape[1])), '"r"(row)'])
    source = f"""extern "C" __global__ void k(int *in, int *out, int4 *tile) {{
        __shared__ int4 s[32]; int l = threadIdx.x, row = __cvta_generic_to_shared(s + l);
        s[l] = tile[l]; __syncwarp();
        asm volatile("{instruction}" : {operands} : "memory");
        __syncwarp(); tile[l] = s[l]; }}"""
    out = np.zeros((32, max(outputs, 1)), "i4")
    tile = np.zeros(256, "u2") if tile is None else tile
    launch_with_arrays("k", (1,), (32,), inputs, out, tile, module=cuda.module_from_buffer(compile_source(source)))
    return out


def distribute_fragment(matrix: Array, lane_strides: tuple[int, int], *values: tuple[int, int]) -> Array:
    """Return each lane's elements of `matrix`, selected by strides into its column-major form.

    `lane_strides` multiply lane % 4 and lane
    4. Each of `values` is the (size, stride) of an axis within a lane.
    """
    offsets = np.zeros(1, int)
    for size, stride in values:
        offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
    lane = np.arange(32)[:, None]
    return matrix.ravel("F")[lane % 4 * lane_strides[0] + lane // 4 * lane_strides[1] + offsets]


def format_register_groups(*counts: int) -> str:
    numbers = itertools.count()
    return ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in range(count)) + "}" for count in counts)


@require_cc(80)
@pytest.mark.parametrize(
    ("k", "name", "dtype", "accumulator"),
    [(16, "f16", F16, "f32"), (16, "f16", F16, "f16"), (8, "f16", F16, "f32"), (16, "bf16", BF16, "f32"),
     (8, "bf16", BF16, "f32"), (8, "tf32", "f4", "f32"), (4, "tf32", "f4", "f32"), (32, "s8", "i1", "s32"),
     (32, "u8", "u1", "s32"), pytest.param(32, "e4m3", E4M3, "f32", marks=require_cc(89)),
     pytest.param(32, "e5m2", E5M2, "f32", marks=require_cc(89))],
)  # fmt: skip
def test_mma_layouts(k: int, name: str, dtype: Any, accumulator: str) -> None:
    limits = (0, 256) if name == "u8" else (-5, 6)
    a, b, c = (rng.integers(*limits, shape) for shape in ((16, k), (8, k), (16, 8)))
    per_register, total = 4 // np.dtype(dtype).itemsize, {"f32": "f4", "f16": "f2", "s32": "i4"}[accumulator]
    parts = [
        distribute_fragment(
            a.astype(dtype),
            (16 * per_register, 1),
            (per_register, 16),
            (2, 8),
            (k // 4 // per_register, 64 * per_register),
        ).view("i4"),
        distribute_fragment(
            b.astype(dtype),
            (8 * per_register, 1),
            (per_register, 8),
            (k // 4 // per_register, 32 * per_register),
        ).view("i4"),
        distribute_fragment(c.astype(total), (32, 1), (2, 16), (2, 8)).view("i4"),
    ]
    if name == "tf32":
        parts[0] |= 0x1FFF  # the low bits are ignored
    counts = [part.shape[1] for part in parts]
    operands = format_register_groups(counts[2], *counts)
    text = f"mma.sync.aligned.m16n8k{k}.row.col.{accumulator}.{name}.{name}.{accumulator} {operands};"
    assert_array_equal(
        run_on_warp(text, np.hstack(parts), counts[2]).view(total),
        distribute_fragment(a @ b.T + c, (32, 1), (2, 16), (2, 8)),
    )


@require_cc(75)
@pytest.mark.parametrize(("count", "trans"), list(itertools.product((1, 2, 4), ("", ".trans"))))
def test_matrix_load_and_store(count: int, trans: str) -> None:
    tile = np.arange(256, dtype="u2")
    lane_strides, pair_stride = ((16, 1), 8) if trans else ((2, 8), 1)
    expected, form = (
        distribute_fragment(tile, lane_strides, (2, pair_stride), (count, 64)),
        f"sync.aligned.m8n8.x{count}{trans}.shared.b16",
    )
    loaded = run_on_warp(
        f"ldmatrix.{form} {format_register_groups(count)}, [%{count + 1}];", np.zeros((32, 1), "i4"), count, tile
    )
    assert_array_equal(loaded.view("u2"), expected)
    if count == 1:
        flipped = run_on_warp("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;", loaded, 1)
        assert_array_equal(flipped.view("u2").reshape(8, 8), expected.reshape(8, 8).T)
    if CC >= 90:
        run_on_warp(
            f"stmatrix.{form} [%{count}], {format_register_groups(count)};", loaded, 0, stored := np.zeros_like(tile)
        )
        assert_array_equal(stored, tile * (tile < 64 * count))


# Strictness


@require_cc(80)
def test_async_copies_complete_at_their_wait() -> None:
    launch_with_arrays("early_read", (1,), (1,), np.array([7, 8, 9, 10], "i4"), out := np.zeros(5, "i4"))
    assert out.tolist() == [POISON, 7, POISON, 7, 0]


def test_memory() -> None:
    free, total = cuda.mem_get_info()
    block = cuda.mem_alloc(1000)
    assert (total, free - cuda.mem_get_info()[0]) == (4 << 30, 1024)
    assert np.isnan(cuda.from_device(block, 250, "f4")).all()
    cuda.memset_d16(block, 7, 500)
    assert (cuda.from_device(block, 500, "u2") == 7).all()
    with pytest.raises(cuda.MemoryError):
        cuda.mem_alloc(total)
    for invalid_call in (
        lambda: cuda.mem_alloc(0),
        lambda: cuda.memcpy_htod(block, bytes(1001)),
        lambda: cuda.memset_d32(block, 0, 251),
    ):
        with pytest.raises(cuda.LogicError, match="invalid argument"):
            invalid_call()


def test_streams_are_asynchronous() -> None:
    stream, start, end = cuda.Stream(), cuda.Event(), cuda.Event()
    host, device = cuda.pagelocked_zeros(64, "f4"), cuda.mem_alloc(256)
    host[:] = 2
    start.record(stream)
    cuda.memcpy_htod_async(device, host, stream)
    launch_with_arrays("add", (1,), (64,), device, device, device, i32(64), stream=stream)
    cuda.memcpy_dtoh_async(host, device, stream)
    end.record(stream)
    assert (host == 2).all()
    assert [end.query(), end.query(), stream.is_done()] == [False, True, True]
    assert (host == 4).all() and end.time_since(start) > 0


def test_function_attributes_and_occupancy() -> None:
    assert load_test_kernels().get_function("bounded").max_threads_per_block == 128
    assert load_test_kernels().get_function("shared_at").shared_size_bytes == 512
    _, module = driver.cuModuleLoadData(compile_test_kernels())
    _, function = driver.cuModuleGetFunction(module, b"add")
    _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, 256, 0)
    assert blocks * 256 == cuda.Device(0).get_attribute(cuda.device_attribute.MAX_THREADS_PER_MULTIPROCESSOR)
    assert len(driver.cuDeviceGetUuid(0)[1].bytes) == 16


def test_launch_limits() -> None:
    x = cuda.mem_alloc(256)
    for name, grid, block, shared in [
        ("write_at", (1,), (1025,), 0), ("write_at", (1,), (33, 32), 0), ("write_at", (1,), (1, 1, 65), 0),
        ("write_at", (1, 65536), (1,), 0), ("write_at", (1, 1, 65536), (1,), 0), ("write_at", (0,), (1,), 0),
        ("bounded", (1,), (129,), 0), ("write_at", (1,), (1,), 49153), ("shared_at", (1,), (1,), 49152),
    ]:  # fmt: skip
        with pytest.raises(cuda.LogicError, match="invalid argument"):
            launch_with_arrays(name, grid, block, x, i32(0), shared=shared)
    with pytest.raises(cuda.LaunchError, match="too many resources"):
        launch_with_arrays("write_at", (1,), (1,), x, np.int64(0))
    with pytest.raises(cuda.LogicError, match="invalid argument"):
        launch_with_arrays("write_at", (1,), (1,), x)
    limit = cuda.Device(0).get_attribute(cuda.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    function, attribute = (
        load_test_kernels().get_function("dynamic_at"),
        cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES,
    )
    with pytest.raises(cuda.LogicError, match="invalid argument"):
        function.set_attribute(attribute, limit + 1)
    function.set_attribute(attribute, limit)
    function(x, i32(limit // 4 - 1), block=(1, 1, 1), shared=limit)
    cuda.Context.synchronize()


@pytest.mark.parametrize(
    ("target", "params", "body", "message"),
    [
        (50, "", "frobnicate.b32 r, r;", "`frobnicate.b32`: unsupported instruction"),
        (50, "", "add.wobbly.s32 r, r, r;", "unsupported modifier .wobbly"),
        (50, "", "wgmma.fence.sync.aligned;", "wgmma"),
        (50, "", "add.s64 r, r, r;", "r is .b32 but is used as .s64"),
        (50, "", "add.s32 r, r, r, r;", "too many operands"),
        (50, "", "redux.sync.add.s32 r, r, -1;", "requires .target sm_80"),
        (50, "", ".shared .b8 s[49153]; mov.b32 r, s;", "too much shared data"),
        (50, ".param .b8 p[4097]", "", "too much parameter space"),
        (100, "", "", "sm_100"),
    ],
)
def test_refused_ptx(target: int, params: str, body: str, message: str) -> None:
    ptx = f".version 8.0\n.target sm_{target}\n.address_size 64\n.entry k({params}) {{ .reg .b32 r; {body} ret; }}\0"
    with pytest.raises(cuda.LogicError, match=f"a PTX JIT compilation failed.*{message}"):
        cuda.module_from_buffer(ptx.encode())


def test_cubin_is_refused(capfd: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(cuda.Error, match="no kernel image"):
        cuda.module_from_buffer(compile_source('extern "C" __global__ void k() {}', cubin=True))
    assert "load PTX instead" in capfd.readouterr().err


PRELUDE = """
import ctypes, os, sys, numpy as np, pycuda.driver as cuda
lib = ctypes.CDLL("libcuda.so.1")
cuda.init()
context = cuda.Device(0).make_context()
module, x = cuda.module_from_buffer(sys.stdin.buffer.read()), cuda.mem_alloc(256)
def launch_kernel(name, n):
    module.get_function(name)(np.uint64(address), np.int32(n), block=(64, 1, 1), shared=16)
address = int(x)
"""
FOREIGN_MEMORY = "cuda.Device(0).make_context(); y = cuda.mem_alloc(8); address = int(y); context.pop()"


def run_in_new_process(
    script: str, *options: str, prelude: str = PRELUDE, ptx: bytes = b"", **variables: str
) -> tuple[str, str]:
    """Run `script` under the simulator and return its stdout and stderr. A fault disables CUDA in its process."""
    command = [
        sys.executable,
        str(HERE / "run"),
        f"--cc={CC / 10}",
        *options,
        "--",
        sys.executable,
        "-uc",
        f"{prelude}\n{script}\nos._exit(0)",
    ]
    environment = os.environ | variables
    process = subprocess.run(
        command, input=ptx or compile_test_kernels(), capture_output=True, env=environment, check=False
    )
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode().strip(), process.stderr.decode()


@pytest.mark.parametrize(
    ("setup", "kernel", "n", "code", "message"),
    [
        ("", "read_at", 63, 0, ""),
        ("", "read_at", 64, 700, "offset 256 of 256 bytes at 0x"),
        ("", "write_at", -1, 700, "4-byte global write at 0x"),
        ("", "null_read", 0, 700, "0xfffffffffffffffc"),
        ("x.free()", "write_at", 0, 700, "nothing is allocated"),
        ("host = np.zeros(64); address = host.ctypes.data", "write_at", 0, 700, "nothing is allocated"),
        (FOREIGN_MEMORY, "write_at", 0, 700, "another context"),
        ("", "misaligned", 1, 716, "misaligned"),
        ("", "shared_at", 64, 700, "shared write"),
        ("", "dynamic_at", 4, 700, "offset 16 of 16 bytes"),
        ("", "local_at", 8, 700, "local write"),
        ("", "recurse", 10**8, 700, "stack overflow"),
        ("", "deadlocked_shuffle", 5, 702, "deadlock"),
        ("", "split_barrier", 5, 702, "divergent barrier"),
        ("", "outside_mask", 1, 715, "member mask"),
        pytest.param("", "partial_warp_mma", 0, 715, "all 32 lanes", marks=require_cc(80)),
        ("", "trap", 0, 719, "trap"),
        ("", "failed_assert", 1, 710, "n == 0"),
    ],
)  # fmt: skip
def test_faults_are_sticky(setup: str, kernel: str, n: int, code: int, message: str) -> None:
    allocate = "lib.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(8))"
    out, err = run_in_new_process(
        f"{setup}\nlaunch_kernel('{kernel}', {n}); print({allocate}, lib.cuCtxSynchronize(), {allocate})"
    )
    assert out == f"0 {code} {code}"
    assert (message in err and f"kernel {kernel}," in err) if code else not err


def test_use_after_fork() -> None:
    script = "if not os.fork(): print(lib.cuCtxSynchronize(), lib.cuInit(0)); os._exit(0)\n"
    script += "os.wait(); print(lib.cuCtxSynchronize())"
    assert run_in_new_process(script)[0] == "3 3\n0"


def test_reverse_exposes_a_missing_barrier() -> None:
    script = "launch_kernel('missing_barrier', 5); print(cuda.from_device(x, 64, 'i4')[63])"
    assert [run_in_new_process(script, *options)[0] for options in ([], ["--reverse"])] == ["5", str(POISON)]


def test_stats(tmp_path: Path) -> None:
    run_in_new_process(
        "launch_kernel('strided', 1); launch_kernel('strided', 2); context.synchronize()",
        f"--stats={tmp_path / 'stats'}",
    )
    dense, sparse = map(json.loads, (tmp_path / "stats").read_text().splitlines())
    assert (dense["kernel"], dense["grid"], dense["block"]) == ("strided", [1, 1, 1], [64, 1, 1])
    assert dense["global_load"] == {"bytes": 256, "requests": 2, "sectors": 8, "sectors_per_request": 4}
    assert (sparse["global_load"]["sectors_per_request"], dense["shared_bank_conflicts"]) == (8, 62)


def test_devices_and_driver_options() -> None:
    prelude = "import ctypes, os, sys, pycuda.driver as cuda; lib = ctypes.CDLL('libcuda.so.1')"
    script = "cuda.init(); d = cuda.Device(0); print(d.count(), d.name(), d.compute_capability(), d.pci_bus_id())"
    listed, _ = run_in_new_process(script, "--devices=3", "--cc=6.1", prelude=prelude, CUDA_VISIBLE_DEVICES="2,0")
    assert listed == "2 cudasim (CPU simulation) (6, 1) 0000:03:00.0"
    assert run_in_new_process("print(lib.cuInit(0))", "--devices=0", prelude=prelude)[0] == "100"
    load = "cuda.init(); cuda.Device(0).make_context(); print(lib.cuModuleLoadData(bytes(8), sys.stdin.buffer.read()))"
    assert run_in_new_process(load, "--driver=12.2", prelude=prelude)[0] == "222"


if __name__ == "__main__":
    sys.exit(pytest.main([*map(str, sorted(HERE.glob("selftest*.py"))), "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
