"""Specs that reach each template, at sizes that exercise its boundary cases, and helpers to lower and run them."""

from typing import NamedTuple

import numpy as np

from kernelpost_compiler import frontend
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_schemas.dtypes import DType


def lower_spec(spec, target, dtype="float16", sizes=None, **options):
    return lower_program(frontend.check(spec, dtype=DType(dtype), sizes=sizes or {}), target, Options(**options))


def get_template_names(plan):
    """Return the name of the template of each launch."""
    return [launch.kernel.split("_")[0] for launch in plan.launches]


def run_on_whole_numbers(harness, spec, sizes=None, **fields):
    """Run `spec` on small whole numbers, whose sums are exact. Assert that `verify` finds no difference at all."""
    program, generator = frontend.check(spec, sizes=sizes or {}), np.random.default_rng(0)
    inputs = {
        tensor.name: generator.integers(0 if tensor.dtype.kind == "uint" else -4, 5, program.evaluate_shape(tensor))
        for tensor in program.inputs
    }
    outcome = harness.run_job(spec, inputs, sizes=sizes or {}, verify=True, artifacts=True, **fields)
    assert not outcome.failed, outcome.diagnostics
    assert all(report.max_abs_error == 0 for report in outcome.verification.outputs.values())
    return outcome


class Case(NamedTuple):
    spec: str
    sizes: dict
    dtype: str = "float16"
    integers: tuple = (-5, 5)

    def make_inputs(self):
        program = frontend.check(self.spec, dtype=DType(self.dtype), sizes=self.sizes)
        random = np.random.default_rng(len(self.spec))

        def make_tensor(tensor):
            shape = program.evaluate_shape(tensor)
            return random.standard_normal(shape) if tensor.dtype.is_float else random.integers(*self.integers, shape)

        return {tensor.name: make_tensor(tensor) for tensor in program.inputs}

    def assert_correct(self, harness, **fields):
        """Run the case on `harness`, and compare its outputs with the reference evaluator's."""
        outcome = harness.run_job(
            self.spec, self.make_inputs(), dtype=self.dtype, sizes=self.sizes, verify=True, **fields
        )
        assert not outcome.failed, (outcome.diagnostics, outcome.artifacts and outcome.artifacts.log)
        assert outcome.verification.passed
        return outcome


SOFTMAX = "X: T[r, c]; Y = softmax(X)"
INDEXED_SOFTMAX = """
X: T[r, c]
top[i] = max(X[i, k] for k in range(c))
E[i, j] = exp(X[i, j] - top[i])
total[i] = sum(E[i, k] for k in range(c))
Y[i, j] = E[i, j] / total[i]
"""
LAYER_NORM = "X: T[r, c]; R: T[r, c]; G: T[c]; B: T[c]; H = X + R; Y = layer_norm(H, G, B); return H, Y"
MATMUL = "A: T[m, k]; B: T[k, n]; C: T[n]; Y = relu(A @ B + C)"
MATMUL_TRANSPOSED = "A: T[k, m]; B: T[n, k]; Y = A.T @ B.T"
CONVOLUTION = """
X: T[b, c, h, w]; K: T[o, c, 3, 3]; Y: T[b, o, h, w]
Y[n, f, y, x] = sum(X[n, q, y + u - 1, x + v - 1] * K[f, q, u, v]
                    for q in range(c) for u in range(3) for v in range(3)
                    if 0 <= y + u - 1 < h and 0 <= x + v - 1 < w)
"""
ADAM = """
P: T[n]; G: T[n]; M: f32[n]; V: f32[n]
M2 = 0.9 * M + 0.1 * G; V2 = 0.999 * abs(V) + 0.001 * G * G; P2: T[n] = P - 0.01 * M2 / (sqrt(V2) + 1e-8)
return P2, M2, V2
"""
SCALED = "A: T[m, k]; B: T[n, k]; S: T[n]; Y[i, j] = sum(A[i, q] * B[j, q] * S[j] for q in range(k))"
GATE = "X: T[r, c]; G: T[c]; Y[i, j] = X[i, j] * sigmoid(G[j])"
SCATTER = "V: T[n, d]; K: i32[n]; Y = scatter_add(V, K, r)"

CASES = {
    "map with a tail": Case(ADAM, {"n": 70_001}),
    "map with a broadcast row": Case("X: T[r, c]; B: T[c]; S: T[r, 1]; Y = X * S + B", {"r": 37, "c": 72}),
    "map of three columns": Case("X: T[r, 3]; B: T[3]; Y = X + B", {"r": 1001}, "bfloat16"),
    "map of five columns, mirrored": Case("X: T[r, 5]; S: T[r, 1]; Y = X[:, ::-1] * S", {"r": 203}),
    "map of odd rows": Case("X: T[r, c]; B: T[c]; Y = X[:, ::-1] + B; Z = X[::2, ::3]", {"r": 19, "c": 101}),
    "map of pairs": Case(
        "X: T[r, c]; C: T[r, c // 2]; Y[i, j] = X[i, j] * C[i, j // 2] + X[i, j ^ 1]", {"r": 5, "c": 64}
    ),
    "filter": Case(
        "X: T[n]; W: T[t]; Y: T[n - t + 1]; Y[i] = sum(X[i + k] * W[k] for k in range(t))", {"n": 900, "t": 63}
    ),
    "padded stencil": Case(
        "X: T[r, c]; Y[i, j] = X[i, j] + (X[i - 1, j] if i > 0 else 0) + (X[i, j + 1] if j + 1 < c else 0)",
        {"r": 21, "c": 40},
    ),
    "padding": Case(
        "X: T[r, c]; Y: T[r + 2, c + 41]; Y[i, j] = X[i - 1, j - 32] if 1 <= i <= r and 32 <= j < c + 32 else -1",
        {"r": 5, "c": 300},
    ),
    "conditions on each side of a diagonal": Case(
        "X: T[n, n]; Y: T[n, n]; Y[i, j] = 1 if j == i else X[i, j] if 2 * j <= i else -X[j, i - 1] if i > j else 0",
        {"n": 150},
        "float32",
    ),
    "concatenation past a margin": Case("X: T[r, c]; Y = concat([X, -X, X[:, ::-1]], axis=1)", {"r": 2, "c": 33_003}),
    "a mask by lengths": Case(
        "X: T[r, c]; L: i64[r]; Y[i, j] = X[i, j] * (j < L[i] << 31) + (j == L[i])", {"r": 30, "c": 37}
    ),
    "an index that only parity keeps in range": Case(
        "X: T[r, c]; Y: T[r, c]; Y[i, j] = -X[i, j + 1] if j % 2 == 0 else X[i, j - 1]", {"r": 3, "c": 70}
    ),
    "rolled and repeated": Case(
        "X: T[r, c]; Y: T[r, 2 * c]; Y[i, j] = X[i, (j + 5) % c] + X[i, j // 2] + X[i, min(j, c - 1)]",
        {"r": 3, "c": 83},
    ),
    "pooling with padding": Case(
        "X: T[c, h, h]; Y: T[c, h // 2, h // 2]\n"
        "Y[a, i, j] = max(X[a, 2 * i + u - 1, 2 * j + v - 1] for u in range(3) for v in range(3)"
        " if 2 * i + u > 0 and 2 * j + v > 0)",
        {"c": 2, "h": 116},
    ),
    "a wide padded filter": Case(
        "X: T[r, c]; W: T[5, 5]; Y: T[r, c]\n"
        "Y[i, j] = sum(X[i + u - 2, j + v - 2] * W[u, v] for u in range(5) for v in range(5)"
        " if 0 <= i + u - 2 < r and 0 <= j + v - 2 < c)",
        {"r": 6, "c": 401},
    ),
    "planes to pixels and back": Case(
        "X: T[b, 3, s]; P: T[b, s, 3]; Y = transpose(X, (0, 2, 1)); Z = transpose(P, (0, 2, 1))", {"b": 2, "s": 1003}
    ),
    "bools that lie apart": Case(
        "B: bool[r, c]; P: bool[3, r]; X = B[:, 0] ^ B[:, 1]; Y = any(B[:, :3], axis=1); Z = P.T; W = B[:, ::2]",
        {"r": 45, "c": 40},
        integers=(0, 2),
    ),
    "a short slice and a short gather": Case("X: T[r, 4]; K: i64[n]; Y = X[:, :3]; Z = X[K]", {"r": 101, "n": 45}),
    "reshaped outputs": Case(
        "X: T[c, 2, 2, h, w]; Y = reshape(transpose(X, (0, 3, 1, 4, 2)), (c, 2 * h, 2 * w))\n"
        "Z = reshape(sum(X, axis=1).T, (-1, c))",
        {"c": 3, "h": 5, "w": 19},
    ),
    "loops whose bounds are data": Case(
        "X: T[n, c]; L: i32[r]; E: T[v, d]; K: i32[r, c]; A: T[r, c]; B: T[r * 20]; C: T[r, d]\n"
        "A[i, j] = sum(X[k, j] if k <= j else 0 for k in range(L[i]))\n"
        "B[i] = sum(X[low, i % 20] for low in range(L[i // 20]))\n"
        "C[i, j] = E[sum(K[i - 1, k] for k in range(c)), j] if i > 0 else 0",
        {"n": 5, "c": 500, "r": 4, "v": 9000, "d": 64},
    ),
    "bags of gathered rows": Case(
        "E: T[v, d]; K: i64[n, m]; Y[i, j] = sum(E[K[i, k], j] for k in range(m))",
        {"v": 6000, "d": 100, "n": 3, "m": 40},
    ),
    "gathered rows": Case("E: T[v, d]; K: i64[n]; Y = E[K]", {"v": 5, "d": 48, "n": 77}),
    "gathered elements": Case("E: T[v]; K: i8[n]; Y = (E * 2)[K]", {"v": 5, "n": 1003}),
    "gathers along rows": Case("X: T[r, c]; K: i64[r, k]; Y[i, j] = X[i, K[i, j]]", {"r": 9, "c": 40, "k": 21}),
    "sparse rows": Case(
        "V: T[z]; C: i32[z]; X: T[n]; L: i32[r]; P = cumsum(L * L * 2); Y: T[r - 1]; at: i64[r - 1]\n"
        "Y[i] = sum(V[k] * X[C[k]] for k in range(P[i], P[i + 1]))\n"
        "at[i] = argmax(V[k] for k in range(P[i], P[i + 1] + 2) if k % 3 != 1)",
        {"z": 2000, "n": 5, "r": 40},
    ),
    "a function that every row would repeat": Case(GATE, {"r": 300, "c": 120}),
    "transpose": Case("X: T[r, c]; B: T[c, r]; Y = X.T + B", {"r": 72, "c": 136}),
    "transpose of odd batches": Case("X: T[b, r, c]; Y = transpose(X, (2, 0, 1))", {"b": 3, "r": 37, "c": 83}, "f32"),
    "transpose of overlapping tiles": Case("X: T[b, r, c]; Y = transpose(X, (2, 0, 1))", {"b": 3, "r": 130, "c": 50}),
    "transpose of bytes and doubles": Case("X: i8[r, c]; D: f64[r, c]; Y = X.T; Z = D[1:].T", {"r": 25, "c": 40}),
    "softmax of two vectors": Case(SOFTMAX, {"r": 50, "c": 17}),
    "softmax of short rows": Case(SOFTMAX, {"r": 1001, "c": 3}),
    "softmax": Case(SOFTMAX, {"r": 19, "c": 1000}),
    "softmax of odd rows": Case(INDEXED_SOFTMAX, {"r": 9, "c": 2039}, "bfloat16"),
    "softmax of long rows": Case(SOFTMAX, {"r": 8, "c": 33_000}, "float32"),
    "softmax of one row": Case(SOFTMAX, {"r": 1, "c": 140_001}, "float32"),
    "softmax of columns": Case("X: T[r, c]; Y = softmax(X, axis=0)", {"r": 70, "c": 50}),
    "layer norm with a residual": Case(LAYER_NORM, {"r": 11, "c": 768}),
    "group norm": Case(
        "X: T[b, c, s]; Y = (X - mean(X, axis=(1, 2), keepdims=True)) * rsqrt(var(X, axis=(1, 2), keepdims=True))",
        {"b": 9, "c": 6, "s": 20},
    ),
    "cross entropy": Case(
        "X: T[r, c]; L: i64[r]; P = log_softmax(X); loss = -mean(P[i, L[i]] for i in range(r))", {"r": 40, "c": 100}
    ),
    "long reductions": Case("X: T[n]; s: f32 = sum(X); m = max(X); at = argmin(X); p = any(X > 4)", {"n": 200_003}),
    "reductions of rows": Case("X: T[r, c]; a = argmax(X, axis=1); s = sum(X, axis=1)", {"r": 33, "c": 150}, "int16"),
    "reductions of columns": Case("X: T[r, c]; a = argmax(X, axis=0); s = sum(X, axis=0)", {"r": 4200, "c": 36}),
    "reductions of wide columns": Case("X: T[r, c]; a = argmin(X, axis=0); s = sum(X, axis=0)", {"r": 130, "c": 4200}),
    "reduction of three columns": Case("X: T[r, 3]; s = mean(X, axis=0)", {"r": 70_001}),
    "reduction of outer axes": Case("X: T[b, c, s]; Y = sum(X, axis=(0, 2))", {"b": 20, "c": 5, "s": 300}),
    "reduction of the outer and a short last axis": Case(
        "X: T[b, c, 3]; Y = sum(X, axis=(0, 2)); Z = min(X, axis=(0, 2))", {"b": 70, "c": 11}
    ),
    "triangular reduction": Case(
        "X: T[n, n]; Y[i] = X[i, i] + max((X[i, k] for k in range(i) if k % 3), default=0)", {"n": 150}
    ),
    "matrix and vector": Case("A: T[r, c]; X: T[c]; V: T[r]; Y = A @ X; Z = V @ A", {"r": 130, "c": 264}),
    "matmul": Case(MATMUL, {"m": 136, "k": 200, "n": 264}),
    "matmul of odd sizes": Case(MATMUL, {"m": 67, "k": 131, "n": 45}, "bfloat16"),
    "matmul of transposes": Case(MATMUL_TRANSPOSED, {"m": 72, "k": 88, "n": 40}),
    "matmul of bfloat16 transposes": Case(MATMUL_TRANSPOSED, {"m": 13, "k": 551, "n": 40}, "bfloat16"),
    "matmul of float32": Case(MATMUL_TRANSPOSED, {"m": 70, "k": 530, "n": 100}, "float32"),
    "matmul of float64": Case(MATMUL, {"m": 20, "k": 33, "n": 9}, "float64"),
    "matmul of bytes": Case("A: T[m, k]; Y = A @ A.T", {"m": 20, "k": 70}, "int8", (-128, 128)),
    "matmul with a long sum": Case(MATMUL, {"m": 4, "k": 9001, "n": 16}),
    "matmul of wide float64 transposes": Case(MATMUL_TRANSPOSED, {"m": 48, "k": 65, "n": 1000}, "float64"),
    "matmul of three columns": Case(MATMUL, {"m": 37, "k": 100, "n": 3}),
    "matmul of two rows": Case("A: T[m, k]; B: T[n, k]; Y = A @ B.T", {"m": 2, "k": 70, "n": 45}, "int8", (-128, 128)),
    "matmul with a factor in its terms": Case(SCALED, {"m": 24, "k": 40, "n": 32}),
    "convolution with channels last": Case(
        "X: T[h, w, c]; K: T[3, 3, c, o]; Y: T[h - 2, w - 2, o]\n"
        "Y[y, x, f] = sum(X[y + u, x + v, q] * K[u, v, q, f] for u in range(3) for v in range(3) for q in range(c))",
        {"h": 5, "w": 9, "c": 64, "o": 20},
        "bfloat16",
    ),
    "convolution with a stride": Case(
        "X: T[c, h, h]; K: T[o, c, 3, 3]; Y: T[o, h // 2, h // 2]\n"
        "Y[f, y, x] = sum(X[q, 2 * y + u - 1, 2 * x + v - 1] * K[f, q, u, v]"
        " for q in range(c) for u in range(3) for v in range(3) if 2 * y + u > 0 and 2 * x + v > 0)",
        {"c": 3, "h": 38, "o": 9},
        "bfloat16",
    ),
    "batched matmul": Case("A: T[b, m, k]; B: T[b, k, n]; Y = A @ B", {"b": 3, "m": 17, "k": 24, "n": 24}),
    "convolution": Case(CONVOLUTION, {"b": 2, "c": 5, "h": 9, "w": 20, "o": 7}),
    "convolution of float32": Case(CONVOLUTION, {"b": 2, "c": 4, "h": 7, "w": 7, "o": 16}, "float32"),
    "running sums of rows": Case("X: T[r, c]; Y = cumsum(X, axis=1)", {"r": 5, "c": 1000}),
    "running sums of short rows": Case("X: T[r, c]; Y = cumsum(X, axis=1) * 2", {"r": 43, "c": 5}),
    "a long running sum": Case("X: T[n]; Y = cumsum(X, axis=0)", {"n": 140_001}, "int32"),
    "running sums of columns": Case("X: T[r, c]; Y = cumsum(X, axis=0)", {"r": 4200, "c": 19}, "float32"),
    "an exclusive running sum": Case("X: T[n]; Y: T[n]; Y[i] = sum(X[k] for k in range(i))", {"n": 300}),
    "running extremes": Case(
        "X: T[r, c]; Y: T[r, c]; Z: T[r, c]; Y[i, j] = max(X[i, k] for k in range(j + 1))\n"
        "Z[i, j] = min((X[k, j] for k in range(i)), default=7)",
        {"r": 37, "c": 150},
    ),
    "running totals from the end": Case(
        "X: T[n]; Y: i64[n]; Z: T[n - 2]; Y[i] = prod(X[k] | 1 for k in range(i + 1, n))\n"
        "Z[i] = max(X[k] for k in range(i + 3))",
        {"n": 700},
        "int16",
    ),
    "scatter of rows": Case(SCATTER, {"n": 300, "d": 37, "r": 50}),
    "scatter of narrow rows": Case(SCATTER, {"n": 300, "d": 9, "r": 50}),
    "scatter of wide rows into a few": Case(SCATTER, {"n": 9000, "d": 19, "r": 5}),
    "scatter into a few rows": Case(SCATTER, {"n": 20_000, "d": 1, "r": 5}, "int64"),
    "scatter into many rows": Case(SCATTER, {"n": 9000, "d": 2, "r": 3000}, "float32"),
}
