"""Matmuls with several terms per lane: by AVX-512 instructions if the CPU has them, and otherwise by an emulation."""

import numpy as np
import pytest

from kernelpost_compiler.backends.cpu.matmul import arithmetic
from kernelpost_compiler.ir.values import call, fma, where
from kernelpost_schemas.dtypes import DType
from tests.compiler.programs import CASES, MATMUL, Case


def flush_subnormals(x):
    return where(abs(x) < 2.0**-126, 0, x)


def make_emulated_dot_product(instruction, dtype):
    def step(left, right, total):
        if instruction == "vpdpbusd":
            for shift in range(0, 32, 8):
                total += (left >> shift & 0xFF).cast(dtype) * ((right << 24 - shift).cast(dtype) >> 24)
            return total
        for shift in (0, 16):
            a, b = (word << shift & 0xFFFF0000 for word in (left, right))
            if instruction == "vpdpwssd":
                total += (a.cast(DType.INT32) >> 16) * (b.cast(DType.INT32) >> 16)
            else:
                total = flush_subnormals(
                    fma(flush_subnormals(a.bitcast(dtype)), flush_subnormals(b.bitcast(dtype)), total)
                )
        return total

    return step


def update_minimum(minimum, words):
    low, high = (call("minimum", minimum >> shift & 0xFFFF, (words >> shift) * 2 - 1 & 0xFFFF) for shift in (0, 16))
    return low | high << 16


@pytest.fixture
def dot_product_cpu(cpu, monkeypatch):
    if not cpu.target.has_avx512_dot_product:
        monkeypatch.setattr(arithmetic, "_make_dot_product", make_emulated_dot_product)
        monkeypatch.setattr(arithmetic, "_UPDATE_MINIMUM", update_minimum)
    return cpu.with_target(kind="cpu", vector_bytes=64, has_avx512_dot_product=True)


@pytest.mark.parametrize("name", [name for name in CASES if "matmul" in name or "convolution" in name])
def test_every_layout(dot_product_cpu, name):
    case = CASES[name]
    case._replace(dtype="int8" if case.dtype == "int8" else "bfloat16").assert_correct(dot_product_cpu)


@pytest.mark.parametrize("terms", [9, 33, 1025, 1026])
def test_odd_term_count(dot_product_cpu, terms):
    Case(MATMUL, {"m": 50, "k": terms, "n": 20}, "bfloat16").assert_correct(dot_product_cpu)


@pytest.mark.parametrize("seed", range(12))
def test_bytes_of_either_sign(dot_product_cpu, seed):
    random = np.random.default_rng(seed)
    m, k, n = (int(random.choice(choices)) for choices in ([5, 13, 50], [8, 9, 11, 38, 130, 2051], [7, 20, 70, 1100]))
    types, transposes = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8")][seed % 3], divmod(seed % 4, 2)
    a, b = (random.integers(0, 256, shape).astype(t) for shape, t in zip([(m, k), (k, n)], types, strict=True))
    inputs = {
        name: x.T if is_transposed else x for name, x, is_transposed in zip("AB", (a, b), transposes, strict=True)
    }
    spec = f"A: {types[0]}[p, q]; B: {types[1]}[r, s]; Y = A{'.T' * transposes[0]} @ B{'.T' * transposes[1]}"
    np.testing.assert_array_equal(dot_product_cpu.run(spec, inputs)["Y"], a.astype(np.int64) @ b)


@pytest.mark.parametrize(("left", "right"), [(-70, -60), (-130, 20), (20, -130)])
def test_tiny_factors_keep_their_subnormals(dot_product_cpu, left, right):
    a, b = np.ones((8, 16)), np.ones((16, 16))
    a[1], b[:, 2] = 2.0**left, 2.0**right
    result = dot_product_cpu.run("A: bf16[m, k]; B: bf16[k, n]; Y: f32[m, n] = A @ B", {"A": a, "B": b})["Y"]
    assert result.tolist() == (a @ b).tolist()
