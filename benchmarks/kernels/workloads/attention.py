"""Attention workloads. Most have three variants: `wide`, with the probabilities cast to `T`, and `fast`."""

from dataclasses import replace

from benchmarks.kernels.workloads.definition import HALF_DTYPES, Family, Workload

_INPUTS = "Q: T[h, s, d]; K: T[h, s, d]; V: T[h, s, d]"
_SOFTMAX = "P = softmax(S)"
_PLAIN = f"""
{_INPUTS}
S = Q @ transpose(K, (0, 2, 1)) * rsqrt(d)
{_SOFTMAX}
Y = P @ V
"""
_MASKED = f"""
{_INPUTS}
R = Q @ transpose(K, (0, 2, 1)) * rsqrt(d)
S[a, i, j] = where({{mask}}, R[a, i, j], -inf)
{_SOFTMAX}
Y = P @ V
"""
_GROUPED = f"""
Q: T[b, h, q, d]; K: T[b, g, s, d]; V: T[b, g, s, d]
S[n, a, i, j] = sum(Q[n, a, i, l] * K[n, a // (h // g), j, l] for l in range(d)) * rsqrt(d)
{_SOFTMAX}
Y[n, a, i, l] = sum(P[n, a, i, j] * V[n, a // (h // g), j, l] for j in range(s))
"""


def _cast_probabilities(spec: str) -> str:
    return spec.replace(_SOFTMAX, "P = T(softmax(S))")


def _make_variants(wide: Workload) -> tuple[Workload, ...]:
    """Return `wide`, and its variants that round the probabilities to `T`."""
    rounded = replace(
        wide, family=Family.ATTENTION_FAST, dtypes=HALF_DTYPES, variant_of=wide.peer_program, rounds_operand=True
    )
    return (
        wide,
        replace(rounded, name=f"{wide.name}_cast", spec=_cast_probabilities(wide.spec)),
        replace(rounded, name=f"{wide.name}_fast", precision="fast"),
    )


_WIDE_WORKLOADS = (
    Workload(
        "attention",
        Family.ATTENTION_WIDE,
        _PLAIN,
        *("h s d", (4, 64, 32), (12, 512, 64), (7, 197, 48), (32, 2048, 128)),
    ),
    Workload(
        "attention_causal",
        Family.ATTENTION_WIDE,
        _MASKED.format(mask="j <= i"),
        *("h s d", (4, 64, 32), (12, 512, 64), (7, 1009, 80), (32, 4096, 128)),
        dtypes=HALF_DTYPES,
    ),
    Workload(
        "attention_grouped",
        Family.ATTENTION_WIDE,
        _GROUPED,
        "b h g q s d",
        *((1, 4, 2, 64, 64, 32), (1, 12, 4, 512, 512, 64), (3, 6, 2, 197, 331, 64), (2, 32, 8, 2048, 2048, 128)),
        dtypes=HALF_DTYPES,
    ),
    Workload(
        "attention_decode",
        Family.ATTENTION_WIDE,
        _GROUPED,
        "b h g q s d",
        *((1, 4, 2, 1, 256, 32), (4, 32, 8, 1, 2048, 128), (1, 14, 2, 1, 10007, 64), (8, 32, 8, 1, 8192, 128)),
        dtypes=HALF_DTYPES,
        variant_of="attention_grouped",
    ),
)
WORKLOADS = (
    *(*_make_variants(workload) for workload in _WIDE_WORKLOADS),
    Workload(
        "attention_window",
        Family.ATTENTION_MASKED,
        _cast_probabilities(_MASKED.format(mask="j <= i and i - j < 512")),
        *("h s d", (1, 640, 32), (4, 2048, 64), (7, 1009, 64), (32, 4096, 128)),
        dtypes=HALF_DTYPES,
        rounds_operand=True,
    ),
)
