"""Matrix multiplication workloads: layouts, 8-bit types, extreme shapes, epilogues and gathered operands."""

from benchmarks.kernels.workloads.definition import HALF_DTYPES, Family, Workload

_SQUARE_SIZES = ("m k n", (128, 128, 128), (1024, 1024, 1024), (509, 251, 1021), (4096, 4096, 4096))
_ODD_SIZES = ("m k n", (65, 63, 67), (1023, 1025, 1021), (1001, 1003, 999), (4095, 4097, 4093))
# PyTorch's 8-bit products require multiples of 16.
_8_BIT_SIZES = ("m k n", (128, 128, 128), (1024, 1024, 1024), (496, 272, 1008), (4096, 8192, 4096))

_FP8 = "A: float8_e4m3fn[m, k]; B: float8_e4m3fn[n, k]; C = bfloat16(A @ B.T)"
_INT4 = """
X: T[m, k]; Q: uint8[n, k // 2]; S: T[n, k // 128]; W: T[n, k]
W[j, l] = (((int32(Q[j, l // 2]) >> int32(4 * (l % 2))) & 15) - 8) * S[j, l // 128]
Y = X @ W.T
"""
_EXPERTS = """
X: T[b, m, k]; W: T[e, n, k]; E: int64[b]
Y[a, i, j] = sum(X[a, i, l] * W[E[a], j, l] for l in range(k))
"""

WORKLOADS = (
    Workload("matmul", Family.MATMUL, "A: T[m, k]; B: T[k, n]; C = A @ B", *_SQUARE_SIZES),
    Workload("matmul_nt", Family.MATMUL, "A: T[m, k]; B: T[n, k]; C = A @ B.T", *_SQUARE_SIZES),
    Workload("matmul_tn", Family.MATMUL, "A: T[k, m]; B: T[k, n]; C = A.T @ B", *_SQUARE_SIZES),
    Workload("matmul_tt", Family.MATMUL, "A: T[k, m]; B: T[n, k]; C = A.T @ B.T", *_SQUARE_SIZES),
    Workload("matmul_odd", Family.MATMUL, "A: T[m, k]; B: T[k, n]; C = A @ B", *_ODD_SIZES, variant_of="matmul"),
    Workload(
        "batched_matmul",
        Family.MATMUL,
        "A: T[b, m, k]; B: T[b, k, n]; C = A @ B",
        *("b m k n", (8, 32, 64, 32), (32, 256, 64, 256), (211, 37, 41, 43), (64, 512, 128, 512)),
    ),
    Workload(
        "matmul_long_k",
        Family.MATMUL,
        "A: T[m, k]; B: T[k, n]; C = A @ B",
        *("m k n", (32, 2048, 32), (192, 32768, 192), (67, 20011, 131), (768, 32768, 768)),
        variant_of="matmul",
        # Tensor cores truncate when they accumulate, so the error grows in proportion to k.
        tolerance=2e-3,
    ),
    Workload(
        "matmul_decode",
        Family.MATMUL,
        "A: T[m, k]; B: T[n, k]; C = A @ B.T",
        *("m k n", (4, 256, 256), (8, 2048, 4096), (5, 4096, 4099), (16, 4096, 14336)),
        dtypes=HALF_DTYPES,
        variant_of="matmul_nt",
    ),
    Workload("matmul_fp8", Family.MATMUL, _FP8, *_8_BIT_SIZES, dtypes=("float8_e4m3fn",), tolerance=1e-3),
    Workload(
        "matmul_fp8_fast",
        Family.MATMUL,
        _FP8,
        *_8_BIT_SIZES,
        dtypes=("float8_e4m3fn",),
        precision="fast",
        # The tensor cores' fp8 accumulator keeps about 14 bits.
        tolerance=0.1,
    ),
    Workload(
        "matmul_int8",
        Family.MATMUL,
        "A: int8[m, k]; B: int8[n, k]; C = int32(A @ B.T)",
        *_8_BIT_SIZES,
        dtypes=("int8",),
    ),
    Workload(
        "linear_relu",
        Family.MATMUL_FUSED,
        "X: T[m, k]; W: T[n, k]; B: T[n]; Y = relu(X @ W.T + B)",
        *("m k n", (32, 256, 256), (512, 768, 1536), (3, 1021, 2039), (4096, 1024, 4096)),
    ),
    Workload(
        "matmul_gated",
        Family.MATMUL_FUSED,
        "X: T[m, k]; G: T[n, k]; U: T[n, k]; Y = silu(X @ G.T) * (X @ U.T)",
        *("m k n", (32, 256, 256), (512, 768, 1536), (509, 520, 1021), (4096, 4096, 8192)),
        # With standard normal inputs, the result overflows float16 at the large sizes.
        dtypes=("bfloat16", "float32"),
        tolerance=1e-3,
    ),
    Workload(
        "matmul_int4",
        Family.MATMUL_GATHERED,
        _INT4,
        *("m k n", (4, 256, 256), (16, 2048, 4096), (131, 1152, 1021), (16, 4096, 14336)),
        dtypes=HALF_DTYPES,
        rounds_operand=True,
    ),
    Workload(
        "matmul_experts",
        Family.MATMUL_GATHERED,
        _EXPERTS,
        *("b e m k n", (4, 3, 16, 64, 64), (16, 8, 64, 512, 512), (13, 5, 37, 264, 251), (32, 8, 256, 2048, 2048)),
        dtypes=HALF_DTYPES,
        index_limit="e",
    ),
)
