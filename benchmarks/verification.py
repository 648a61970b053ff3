"""The time and the memory that `verify` takes on large jobs: `python -m benchmarks.verification`."""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import transformer
from kernelpost_compiler import frontend, reference
from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.reference.value import Array

_MATRICES = "A: f16[m, m]; B: f16[m, m]\n"
SPECS = {
    "`a * x + y`": "X: f16[n]; Y: f16[n]; Z = 2.5 * X + Y",
    "GELU": "X: f16[n]; Y = gelu(X)",
    "Sum": "X: f16[n]; t: f32 = sum(X)",
    "Running sum": "X: f32[n]; Y = cumsum(X, axis=0)",
    "Running sum, indexed": "X: f32[n]; Y: f32[n]; Y[i] = sum(X[k] for k in range(i + 1))",
    "Softmax": "X: f16[2 * m, 2 * m]; Y = softmax(X, axis=-1)",
    "Scatter": "X: f32[n]; K: i32[n]; Y = scatter_add(X, K, m)",
    "Sparse rows": (
        "P: i32[n // 16 + 1]; K: i32[n]; V: f32[n]; X: f32[m]; Y: f32[n // 16]\n"
        "Y[i] = sum(V[k] * X[K[k]] for k in range(P[i], P[i + 1]))"
    ),
    "Matmul": _MATRICES + "Y = A @ B",
    "Triangular matmul": _MATRICES + "Y[i, j] = sum(A[i, k] * B[k, j] for k in range(i + 1))",
    "Scaled matmul": _MATRICES + "s: f16[m]; Y[i, j] = sum(A[i, k] * B[k, j] * s[j] for k in range(m))",
    "Attention": _MATRICES + "Y = softmax(A @ B.T * rsqrt(m), axis=-1) @ B",
    "3 x 3 convolution, 64 channels": (
        "X: f16[m // 128, 64, 56, 56]; W: f16[64, 64, 3, 3]; Y: f16[m // 128, 64, 56, 56]\n"
        "Y[b, f, y, x] = sum(X[b, c, y + u - 1, x + v - 1] * W[f, c, u, v] for c in range(64)\n"
        "    for u in range(3) for v in range(3) if 0 <= y + u - 1 < 56 and 0 <= x + v - 1 < 56)"
    ),
}
BAD_LABEL = _MATRICES + "K: i32[m]; L = log_softmax(A @ B, axis=-1); loss = mean(L[i, K[i]] for i in range(m))"


def prepare_job(spec: str, side: int) -> tuple[Program, dict[str, Array]]:
    """`K` indexes `side` rows, and `P` bounds rows whose lengths follow a power law."""
    rng, length = np.random.default_rng(0), 4 * side * side
    program = frontend.check(spec, sizes={"n": length, "m": side})
    inputs = {}
    for tensor in program.inputs:
        shape = program.evaluate_shape(tensor)
        data: Array = rng.integers(0, side, shape) if tensor.name == "K" else rng.standard_normal(shape, np.float32)
        if tensor.name == "P":
            data = rng.pareto(1.2, shape).cumsum()
            data *= length / data[-1]
        inputs[tensor.name] = data.astype(tensor.dtype.numpy)
    return program, inputs


def measure_seconds(work: Callable[[], object]) -> tuple[float, float]:
    """The wall time and the CPU time of one call."""
    start, cpu_start = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - start, time.process_time() - cpu_start


def print_row(name: str, work: Callable[[], object]) -> None:
    """Runs `work` once for its time, and once more under `tracemalloc` for its memory."""
    seconds, cpu_seconds = measure_seconds(work)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"| {name} | {seconds:.2f} s | {cpu_seconds:.2f} s | {peak / 2**20:.0f} MiB |", flush=True)


def assert_verified(program: Program, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
    verification, diagnostics = reference.verify(program, inputs, outputs)
    assert verification.passed, diagnostics


def compare_with_numpy(token_count: int) -> None:
    """Prints the time of verifying a transformer over that of NumPy's float64 forward pass, the best of three each."""
    inputs = transformer.make_inputs(token_count)
    program, outputs = frontend.check(transformer.make_spec(inputs)), {"logits": transformer.compute_logits(inputs)}
    doubles = {name: array if name == "ids" else array.astype(np.float64) for name, array in inputs.items()}
    report = reference.verify(program, inputs, outputs)[0].outputs["logits"]
    works = partial(assert_verified, program, inputs, outputs), partial(transformer.compute_logits, doubles)
    verify_seconds, numpy_seconds = (min(measure_seconds(work)[0] for _ in range(3)) for work in works)
    rms = np.sqrt(np.mean(np.square(outputs["logits"])))
    print(
        f"GPT-2, {token_count} tokens: {verify_seconds:.2f} s, {verify_seconds / numpy_seconds:.1f} times NumPy; "
        f"{report.unbounded} unchecked; "
        f"largest tolerance {report.max_tolerance / rms:.1e} and error {report.max_abs_error / rms:.1e} of the RMS"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=2048, help="of a matrix; a vector has 4 * side^2 elements")
    parser.add_argument("--only", default="", help="part of a row's name")
    args = parser.parse_args()
    print("| Job | Time | CPU time | Peak memory |\n|---|---|---|---|")
    for name, spec in SPECS.items():
        if args.only in name:
            program, inputs = prepare_job(spec, args.side)
            print_row(name, partial(assert_verified, program, inputs, reference.evaluate(program, inputs)))
    if args.only in (name := "Locating a bad label after a matmul"):
        program, inputs = prepare_job(BAD_LABEL, args.side)
        inputs["K"][-1] = args.side
        print_row(name, partial(reference.locate_fault, program, inputs))
    for token_count in (8, 32, 128) if args.only in "GPT-2" else ():
        compare_with_numpy(token_count)


if __name__ == "__main__":
    main()
