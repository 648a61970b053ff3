"""The decisions of lowering, as its plans show them. No device is needed."""

from dataclasses import replace
from random import Random

import pytest

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_testing.targets import CPU, GPU
from tests.compiler.programs import (
    ADAM,
    CASES,
    CONVOLUTION,
    GATE,
    INDEXED_SOFTMAX,
    LAYER_NORM,
    MATMUL,
    MATMUL_TRANSPOSED,
    SCALED,
    SCATTER,
    SOFTMAX,
    get_template_names,
    lower_spec,
)
from tests.support.kernels import compile_cuda

targets = pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])


@targets
@pytest.mark.parametrize(
    ("spec", "kernels"),
    [
        (ADAM, ["map"]),
        (SOFTMAX, ["rows"]),
        (INDEXED_SOFTMAX, ["rows"]),
        ("X: T[r, c]; Y[i, j] = X[i, j] / sum(X[i, k] for k in range(c))", ["rows"]),
        (LAYER_NORM, ["rows"]),
        ("X: T[r, c]; Y = exp(X.T)", ["transpose"]),
        ("X: T[b, r, c]; Y = reshape(transpose(X, (0, 2, 1)), (-1, r))", ["transpose"]),
        (SCALED, ["matmul"]),
        ("X: T[r, c]; Y = cumsum(X * X, axis=1) + 1", ["scan"]),
        ("X: T[r, c]; Y[i, j] = X[i, j] + sum(X[i, k] for k in range(j + 1))", ["scan"]),
        ("X: T[r, c]; Y[i, j] = X[i, j] - max(X[i, k] for k in range(j + 1))", ["scan"]),
        ("X: T[r, c]; Y[i, j] = X[i, j] + sum(X[i, k] for k in range(j, c))", ["scan", "map"]),
        ("X: T[r, c]; Y = sum(X * X)", ["rows", "rows"]),
        ("X: T[r, c]; Y = reshape(reshape(X, (-1,)) + 1, (c, r))", ["map"]),
    ],
)
def test_stages_fuse_into_the_expected_kernels(target, spec, kernels):
    assert get_template_names(lower_spec(spec, target)) == kernels


def test_cpu_fuses_launch_bound_kernels():
    spec = "X: T[r, c]; Y = softmax(X, axis=0)"
    small, large = (lower_spec(spec, CPU, sizes={"r": rows, "c": 512}) for rows in (128, 4096))
    assert len(small.launches) == 1 < len(large.launches)


def test_small_scatter_is_one_launch():
    assert get_template_names(lower_spec(SCATTER, CPU, "float32", {"n": 5000, "d": 1, "r": 500})) == ["chain"]


def test_data_dependent_loop_is_not_fused_into_one_thread():
    spec = "X: T[n]; L: i32[n]; S[i] = sum(sin(X[k] * X[i]) for k in range(L[i])); Y = S / sum(S)"
    assert lower_spec(spec, CPU, sizes={"n": 50_000}).launches[0].grid[0] > 1


def test_large_invariant_is_not_hoisted():
    spec = "W: T[4, m]; P: T[n]; Q: T[m]; Y[i, j] = sum(W[i, k] * exp(P[j] - Q[k]) for k in range(m))"
    assert sum(lower_spec(spec, CPU, sizes={"n": 60_000, "m": 60_000}).allocations) < 2**25


def test_cpu_hoists_row_invariant_function():
    stages = dict(lower_spec(GATE, CPU, trace=True).stages)
    (line,) = (line for line in stages["hoist invariants"].splitlines() if "sigmoid" in line)
    assert "X[" not in line


@targets
def test_epilogue_fuses_into_matmul(target):
    assert get_template_names(lower_spec(MATMUL, replace(target, has_wgmma=False), "float32")) == ["matmul"]


@targets
def test_scaled_product_stays_a_matmul_after_uneven_split_k(target):
    assert "matmul" in get_template_names(lower_spec(SCALED, target, sizes={"m": 64, "n": 64, "k": 20_001}))


@pytest.mark.parametrize("seed", range(4))
def test_cpu_matmul_blocks_fit_the_packed_arrays(seed):
    """The template asserts that they fit, so lowering fails if they do not."""
    random = Random(seed)
    for _ in range(25):
        spec, dtype = random.choice([MATMUL, MATMUL_TRANSPOSED]), random.choice(["bfloat16", "float64", "int32"])
        target = replace(
            CPU,
            vector_bytes=random.choice([16, 32, 64]),
            compute_units=random.choice([1, 2, 16]),
            has_avx512_dot_product=True,
        )
        sizes = {name: int(2 ** random.uniform(3, 12)) for name in "mkn"}
        assert lower_spec(spec, target, dtype, sizes).launches


@targets
@pytest.mark.parametrize("spec", [ADAM, SOFTMAX, MATMUL])
def test_similar_sizes_share_their_source(target, spec):
    names = {ADAM: "n", SOFTMAX: "r", MATMUL: "k"}
    first, second = (lower_spec(spec, target, sizes={names[spec]: size}) for size in (4096, 6144))
    assert first.source == second.source
    assert first.launches != second.launches


@targets
def test_only_unproven_accesses_are_guarded(target):
    assert not lower_spec(CONVOLUTION, target, sizes={"b": 1, "c": 8, "h": 32, "w": 32, "o": 8}).faults
    assert not lower_spec("A: T[n]; Y: T[n]; Y[i] = sum(A[i - k] * A[k] for k in range(i + 1)) // 2", target).faults
    faults = lower_spec("A: i32[n]; Y = A[A] // A", target).faults
    assert {fault.code for fault in faults} == {"index-out-of-bounds", "division-by-zero"}


@targets
def test_moved_data_is_never_converted(target):
    assert "float" not in lower_spec("A: T[n, d]; K: i32[m]; Y = concat([A[K], A])", target).source.split("void", 1)[1]


@targets
@pytest.mark.parametrize("step", ["{0} * {0}", "{0} if {0}[0] > 0 else -{0}", "{0}[1:] + {0}[:-1]"])
def test_source_grows_linearly(target, step):
    def get_source_length(statements):
        lines = ["X0: T[n]", *(f"X{number + 1} = {step.format(f'X{number}')}" for number in range(statements))]
        return len(lower_spec("\n".join(lines), target).source)

    assert get_source_length(120) < 3.5 * get_source_length(40)


def test_intermediates_share_memory():
    lines = ["X0: f32[n, n]", *(f"X{number + 1} = X{number} @ X{number}" for number in range(20))]
    assert len(lower_spec("\n".join(lines), CPU).allocations) == 4


def test_float32_operand_disables_tensor_cores_with_a_note():
    ampere = make_cuda_target(80)
    assert "mma.sync" in lower_spec(MATMUL, ampere).source
    widened = lower_spec("A: T[n, n]; Y = exp(A) @ A", ampere)
    assert "mma.sync" not in widened.source
    (note,) = (diagnostic for diagnostic in widened.diagnostics if diagnostic.code == "tensor-cores-unused")
    assert "float16(" in note.hint
    assert "mma.sync" in lower_spec("A: T[n, n]; Y = float16(exp(A)) @ A", ampere).source


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "layer norm with a residual",
        "matmul",
        "matmul of float32",
        "matmul with a factor in its terms",
        "transpose",
    ],
)
def test_gpu_kernels_do_not_spill(name, arch):
    case = CASES[name]
    artifacts = compile_cuda(case.spec, arch, dtype=case.dtype, sizes=dict.fromkeys(case.sizes, 4096))
    assert {kernel.spill_bytes for kernel in artifacts.kernels} == {0}


@pytest.mark.parametrize(
    ("binds", "word"),
    [('Y.bind(i, "blockIdx.y")', "65535"), ('Y.bind(j, "threadIdx.x"); Y.bind(k, "threadIdx.y")', "4096")],
)
def test_schedule_beyond_launch_limits_is_rejected(binds, word):
    with pytest.raises(DiagnosedError) as raised:
        lower_spec(f"X: T[70000, 64, 64]; Y[i, j, k] = X[i, j, k]\n{binds}", GPU)
    (diagnostic,) = raised.value.diagnostics
    assert (diagnostic.code, diagnostic.line) == ("bad-schedule", 2)
    assert word in diagnostic.message


def test_long_filter_gets_no_im2col_buffer():
    spec = "X: T[n]; W: T[f, t]; Y: T[f, n - t + 1]; Y[o, i] = sum(X[i + k] * W[o, k] for k in range(t))"
    assert sum(lower_spec(spec, GPU, sizes={"n": 2**22, "f": 8, "t": 1024}).allocations) < 2**28


@targets
def test_an_unbound_size_is_reported_in_a_note_and_in_the_source(target):
    spec = "X: f32[größe, c]; Y = X * 2"
    plan = lower_spec(spec, target, sizes={"c": 64})
    (note,) = plan.diagnostics
    assert note.code == "size-assumed" and "`größe`" in note.message and "`c`" not in note.message
    assert "//     gr\\xf6\\xdfe = 1024\n" in plan.source
    bound = lower_spec(spec, target, sizes={"größe": 1024, "c": 64})
    assert not bound.diagnostics and plan.source.endswith(bound.source) and "//" not in bound.source
