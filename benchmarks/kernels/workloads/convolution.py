"""3 x 3 convolution workloads: unpadded, padded in both layouts, strided and depthwise."""

from benchmarks.kernels.workloads.definition import Family, Workload

_TAPS = "for p in range(3) for q in range(3)"
_UNPADDED = f"""
X: T[b, c, s, s]; W: T[f, c, 3, 3]; Y: T[b, f, s - 2, s - 2]
Y[n, o, y, x] = sum(X[n, i, y + p, x + q] * W[o, i, p, q] for i in range(c) {_TAPS})
"""
_PADDED_NCHW_INPUT = """
X: T[b, c, s, s]; P: T[b, c, s + 2, s + 2]
P[n, i, y, x] = X[n, i, y - 1, x - 1] if 1 <= y <= s and 1 <= x <= s else 0
"""
_NCHW = f"""{_PADDED_NCHW_INPUT}
W: T[f, c, 3, 3]; Y: T[b, f, s, s]
Y[n, o, y, x] = sum(P[n, i, y + p, x + q] * W[o, i, p, q] for i in range(c) {_TAPS})
"""
_STRIDED = f"""{_PADDED_NCHW_INPUT}
W: T[f, c, 3, 3]; Y: T[b, f, (s + 1) // 2, (s + 1) // 2]
Y[n, o, y, x] = sum(P[n, i, 2 * y + p, 2 * x + q] * W[o, i, p, q] for i in range(c) {_TAPS})
"""
_DEPTHWISE = f"""{_PADDED_NCHW_INPUT}
W: T[c, 3, 3]; Y: T[b, c, s, s]
Y[n, i, y, x] = sum(P[n, i, y + p, x + q] * W[i, p, q] {_TAPS})
"""
_NHWC = f"""
X: T[b, s, s, c]; W: T[f, 3, 3, c]; P: T[b, s + 2, s + 2, c]; Y: T[b, s, s, f]
P[n, y, x, i] = X[n, y - 1, x - 1, i] if 1 <= y <= s and 1 <= x <= s else 0
Y[n, y, x, o] = sum(P[n, y + p, x + q, i] * W[o, p, q, i] {_TAPS} for i in range(c))
"""
_PADDED_SIZES = ("b c s f", (1, 16, 16, 16), (4, 64, 56, 64), (3, 24, 37, 40), (32, 128, 56, 128))

WORKLOADS = (
    Workload(
        "conv2d",
        Family.CONVOLUTION,
        _UNPADDED,
        *("b c s f", (1, 16, 18, 16), (4, 64, 58, 64), (3, 3, 131, 17), (32, 128, 58, 128)),
    ),
    Workload("conv2d_nchw", Family.CONVOLUTION, _NCHW, *_PADDED_SIZES),
    Workload("conv2d_nhwc", Family.CONVOLUTION, _NHWC, *_PADDED_SIZES),
    Workload(
        "conv2d_strided",
        Family.CONVOLUTION,
        _STRIDED,
        *("b c s f", (1, 16, 16, 16), (4, 64, 56, 128), (3, 24, 37, 40), (64, 128, 56, 256)),
    ),
    Workload(
        "conv2d_depthwise",
        Family.DEPTHWISE,
        _DEPTHWISE,
        *("b c s", (1, 16, 16), (8, 128, 56), (3, 67, 37), (64, 256, 56)),
    ),
)
