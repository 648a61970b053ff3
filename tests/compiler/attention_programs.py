"""Attention, written in different ways, and helpers to lower it."""

import re

from tests.compiler.programs import lower_spec

INPUTS = "Q: T[h, m, d]; K: T[h, n, d]; V: T[h, n, e]\n"
SCORES = INPUTS + "S = Q @ transpose(K, (0, 2, 1)) * rsqrt(d)\n"
SIZES = {"b": 2, "h": 2, "m": 150, "n": 150, "d": 16, "e": 24}


def make_masked_spec(condition, declarations=""):
    return f"{SCORES}{declarations}\nM[a, i, j] = where({condition}, S[a, i, j], -inf)\nY = softmax(M) @ V"


CAUSAL = make_masked_spec("j <= i")
FORMS = {
    "division after the product": INPUTS
    + """S: T[h, m, n]
S[a, i, j] = sum(Q[a, i, k] * K[a, j, k] for k in range(d)) / sqrt(d) if j <= i and i - j < 20 else -inf
top[a, i] = max(S[a, i, j] for j in range(n))
E[a, i, j] = exp(S[a, i, j] - top[a, i])
Z[a, i] = sum(E[a, i, j] for j in range(n))
Y[a, i, c] = sum(E[a, i, j] * V[a, j, c] for j in range(n)) / Z[a, i]""",
    "ranges and filters": INPUTS
    + """S[a, i, j] = sum(Q[a, i, k] * K[a, j, k] * 0.25 for k in range(d))
top[a, i] = max(S[a, i, j] for j in range(i + 1))
Z[a, i] = sum(exp(S[a, i, j] - top[a, i]) for j in range(n) if j <= i)
Y[a, i, c] = sum(exp(S[a, i, j] - top[a, i]) / Z[a, i] * V[a, j, c] for j in range(i + 1))""",
    "grouped heads with a guarded bias": """
Q: T[b, m, 2 * h, d]; K: T[b, n, h, d]; V: T[b, n, h, e]; B: T[2 * h, m]; M: T[b, 2 * h, m, n]
S[z, a, i, j] = sum(Q[z, i, a, k] * K[z, j, a // 2, k] for k in range(d))
M[z, a, i, j] = S[z, a, i, j] / 4 + B[a, i - j] if j <= i else -inf
P = softmax(M)
Y[z, i, a, c] = sum(P[z, a, i, j] * V[z, j, a // 2, c] for j in range(n))""",
    "packed projections": """X: T[m, 3 * h * d]
R = transpose(reshape(X, (m, 3, h, d)), (1, 2, 0, 3))
P = softmax((R[0] * 0.25) @ transpose(R[1], (0, 2, 1)))
Y = reshape(transpose(P @ R[2], (1, 0, 2)), (m, h * d))""",
    "odd transposed operands and a mask tensor": """
Q: T[m, d - 3]; K: T[d - 3, n - 9]; V: T[e - 3, n - 9]; A: T[m, n - 9]; R: T[m, e - 3]
Y = softmax(where(A > -1, 5 * tanh(Q @ K / 5), -inf)) @ V.T
Z = Y + R
return Y, Z""",
}


def select_sizes(spec, **sizes):
    """Return those of `SIZES` and `sizes` that `spec` declares."""
    return {name: value for name, value in (SIZES | sizes).items() if re.search(rf"T\[[^\]]*\b{name}\b", spec)}


def lower_attention(spec, target, dtype="float16", **sizes):
    return lower_spec(spec, target, dtype, select_sizes(spec, **sizes))
