"""Workloads that are limited by memory bandwidth: single operators and fused programs."""

from benchmarks.kernels.workloads.definition import Extents, Family, Workload

_VECTOR_SIZES = ("n", (1 << 16,), (1 << 24,), (3_000_017,), (1 << 26,))


def _make_matrix_sizes(awkward: Extents) -> tuple[str, Extents, Extents, Extents, Extents]:
    return "r c", (128, 512), (4096, 2048), awkward, (8192, 4096)


_PRIMES, _THREE_COLUMNS, _ONE_ROW = (1021, 2039), (700_001, 3), (1, 2_000_003)

_ADD_RMS_NORM = """
X: T[r, c]; R: T[r, c]; G: T[c]
H[i, j] = X[i, j] + R[i, j]
scale[i] = rsqrt(mean(H[i, k] * H[i, k] for k in range(c)) + 1e-5)
Y[i, j] = H[i, j] * scale[i] * G[j]
"""
_CROSS_ENTROPY = """
X: T[r, c]; L: int64[r]
row_max[i] = max(X[i, k] for k in range(c))
loss[i] = row_max[i] + log(sum(exp(X[i, k] - row_max[i]) for k in range(c))) - X[i, L[i]]
"""
_STENCIL = """
X: T[r, c]; Y: T[r - 2, c - 2]
Y[i, j] = 0.25 * (X[i, j + 1] + X[i + 2, j + 1] + X[i + 1, j] + X[i + 1, j + 2])
"""
_ROTARY = """
X: T[h, s, d]; C: T[s, d]; S: T[s, d]
Y = X * C + concat([-X[..., d // 2 :], X[..., : d // 2]], axis=2) * S
"""
_MAX_POOL = """
X: T[c, s, s]; Y: T[c, s // 2, s // 2]
Y[a, i, j] = max(X[a, 2 * i + p, 2 * j + q] for p in range(2) for q in range(2))
"""

WORKLOADS = (
    Workload("copy", Family.MEMORY_BOUND, "X: T[n]; Y[i] = X[i]", *_VECTOR_SIZES),
    Workload("axpy", Family.MEMORY_BOUND, "X: T[n]; Y: T[n]; Z = 2.5 * X + Y", *_VECTOR_SIZES),
    Workload("sum", Family.MEMORY_BOUND, "X: T[n]; total: float32 = sum(X)", *_VECTOR_SIZES),
    Workload("gelu", Family.MEMORY_BOUND, "X: T[r, c]; Y = gelu(X)", *_make_matrix_sizes(_PRIMES)),
    Workload("swiglu", Family.FUSED, "G: T[r, c]; U: T[r, c]; Y = silu(G) * U", *_make_matrix_sizes(_PRIMES)),
    Workload(
        "bias_gelu",
        Family.FUSED,
        "X: T[r, c]; B: T[c]; R: T[r, c]; Y = gelu_tanh(X + B) + R",
        *_make_matrix_sizes(_THREE_COLUMNS),
    ),
    Workload("stencil", Family.FUSED, _STENCIL, *_make_matrix_sizes(_PRIMES)),
    Workload("softmax", Family.MEMORY_BOUND, "X: T[r, c]; Y = softmax(X)", *_make_matrix_sizes(_ONE_ROW)),
    Workload(
        "layer_norm",
        Family.MEMORY_BOUND,
        "X: T[r, c]; G: T[c]; B: T[c]; Y = layer_norm(X, G, B)",
        *_make_matrix_sizes(_PRIMES),
    ),
    Workload("add_rms_norm", Family.FUSED, _ADD_RMS_NORM, *_make_matrix_sizes(_THREE_COLUMNS)),
    Workload("cross_entropy", Family.FUSED, _CROSS_ENTROPY, *_make_matrix_sizes(_PRIMES), index_limit="c"),
    Workload("column_sum", Family.MEMORY_BOUND, "X: T[r, c]; Y = sum(X, axis=0)", *_make_matrix_sizes(_THREE_COLUMNS)),
    Workload(
        "channel_mean",
        Family.MEMORY_BOUND,
        "X: T[b, c, s]; Y = mean(X, axis=(0, 2))",
        *("b c s", (8, 32, 256), (32, 64, 4096), (61, 67, 499), (64, 128, 4096)),
    ),
    Workload("transpose", Family.MEMORY_BOUND, "X: T[r, c]; Y = X.T", *_make_matrix_sizes(_PRIMES)),
    Workload(
        "embedding",
        Family.MEMORY_BOUND,
        "E: T[v, d]; K: int64[n]; Y = E[K]",
        *("v d n", (1024, 64, 1024), (16384, 512, 16384), (50021, 37, 50021), (32768, 1024, 32768)),
        index_limit="v",
    ),
    Workload("matvec", Family.MEMORY_BOUND, "A: T[r, c]; X: T[c]; Y = A @ X", *_make_matrix_sizes(_PRIMES)),
    Workload("cumsum", Family.MEMORY_BOUND, "X: T[r, c]; Y = cumsum(X, axis=1)", *_make_matrix_sizes(_ONE_ROW)),
    Workload(
        "concat",
        Family.MEMORY_BOUND,
        "A: T[r, c]; B: T[r, c]; Y = concat([A, B], axis=1)",
        *_make_matrix_sizes(_PRIMES),
    ),
    Workload(
        "rotary", Family.FUSED, _ROTARY, *("h s d", (4, 128, 64), (32, 2048, 128), (13, 1009, 80), (64, 4096, 128))
    ),
    Workload("max_pool", Family.MEMORY_BOUND, _MAX_POOL, *("c s", (16, 64), (512, 128), (251, 86), (2048, 128))),
    Workload(
        "channels_last",
        Family.MEMORY_BOUND,
        "X: T[b, c, s]; Y = transpose(X, (0, 2, 1))",
        *("b c s", (2, 32, 1024), (16, 128, 4096), (7, 3, 100_003), (64, 128, 4096)),
    ),
    Workload("column_softmax", Family.MEMORY_BOUND, "X: T[r, c]; Y = softmax(X, axis=0)", *_make_matrix_sizes(_PRIMES)),
    Workload(
        "embedding_bag",
        Family.MEMORY_BOUND,
        "E: T[v, d]; K: int64[n, m]; Y = sum(E[K], axis=1)",
        *("v d n m", (1024, 64, 128, 8), (65536, 128, 4096, 32), (50021, 37, 1021, 53), (262144, 128, 16384, 32)),
        index_limit="v",
    ),
    Workload(
        "scatter_add",
        Family.MEMORY_BOUND,
        "G: T[v, d]; V: T[n, d]; K: int64[n]; Y = G + scatter_add(V, K, v)",
        *("v d n", (512, 64, 1024), (8192, 256, 16384), (101, 37, 50021), (32768, 512, 65536)),
        index_limit="v",
    ),
    Workload("column_variance", Family.MEMORY_BOUND, "X: T[r, c]; Y = var(X, axis=0)", *_make_matrix_sizes(_PRIMES)),
    Workload("long_cumsum", Family.MEMORY_BOUND, "X: T[n]; Y = cumsum(X, axis=0)", *_VECTOR_SIZES, dtypes=("float32",)),
    Workload(
        "histogram",
        Family.MEMORY_BOUND,
        "K: int32[n]; ones: int32[n]; ones[i] = 1; Y = scatter_add(ones, K, 256)",
        *_VECTOR_SIZES,
        dtypes=("int32",),
        index_limit=256,
    ),
)
