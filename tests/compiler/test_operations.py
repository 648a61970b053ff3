"""Every operation and every cast, for every dtype that it accepts, on each device."""

import numpy as np
import pytest

from kernelpost_compiler.ir.ops import OPS, TypeRule
from kernelpost_schemas.dtypes import DType
from tests.fuzz.random_tensors import get_edge_values, make_random_tensor

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

STRATEGIES = ("native", "promote", "software")


def make_operation_statements(dtype):
    """A statement for each operation that takes this type. `D` is a divisor, so never an integer zero."""
    lines = []
    for op in OPS.values():
        if dtype.is_float and op.type_rule in (TypeRule.BITS, TypeRule.INTEGER):
            continue
        if (
            dtype is DType.BOOL
            and op.type_rule in (TypeRule.NUMBER, TypeRule.INTEGER)
            and op.name not in ("add", "mul")
        ):
            continue
        args = ["A", "D" if op.name in ("floordiv", "mod") else "B", "C"][: op.arity]
        args[0] = "A < C" if op.name == "where" else "A"
        written = f" {op.symbol} ".join(["", *args][-2:]) if op.symbol else f"{op.name}({', '.join(args)})"
        lines.append(f"{op.name}_ = {written}")
    return [f"{name}: {dtype}[n]" for name in "ABCD"] + lines


def make_cast_statements(dtype):
    lines = [f"to_{other} = {other}(A)" for other in DType]
    same_width = [other for other in DType if other.bits == dtype.bits and DType.BOOL not in (dtype, other)]
    return [f"A: {dtype}[n]", *lines, *[f"as_{other} = bitcast(A, {other})" for other in same_width]]


def make_operands(dtype):
    """Every pair of edge values, then normal values and random bits."""
    rng, edges = np.random.default_rng(0), get_edge_values(dtype)
    pairs = [*np.meshgrid(edges, edges), rng.choice(edges, len(edges) ** 2)]
    random_values = [[make_random_tensor(rng, dtype, 2001, style) for style in ("normal", "bits")] for _ in pairs]
    a, b, c = (np.concatenate([pair.ravel(), *more]) for pair, more in zip(pairs, random_values, strict=True))
    return {"A": a, "B": b, "C": c, "D": b if dtype.is_float else np.where(b == 0, 1, b).astype(dtype.numpy)}


def assert_verified(device, spec, inputs, **fields):
    if fields.get("f16") == "native" and not device.target.native_half:
        pytest.skip("the device has no half arithmetic")
    outcome = device.run_job(spec, inputs, verify=True, **fields)
    assert not outcome.failed, "\n".join(each.message for each in outcome.diagnostics if each.severity == "error")
    assert len(outcome.verification.outputs) == len(spec) - len(inputs)
    return outcome


@pytest.mark.parametrize("dtype", DType)
def test_every_operation(device, dtype):
    assert_verified(device, make_operation_statements(dtype), make_operands(dtype))


@pytest.mark.parametrize("dtype", DType)
def test_every_cast(device, dtype):
    assert_verified(device, make_cast_statements(dtype), {"A": make_operands(dtype)["A"]})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_half_through_every_operation(device, strategy):
    b, c = (np.random.default_rng(seed).permutation(EVERY_HALF) for seed in range(2))
    spec = make_operation_statements(DType.FLOAT16) + make_cast_statements(DType.FLOAT16)[1:]
    outcome = assert_verified(device, spec, {"A": EVERY_HALF, "B": b, "C": c, "D": b}, f16=strategy, precision="strict")
    beyond_one_ulp = {name for name, report in outcome.verification.outputs.items() if report.max_ulp > 1}
    assert beyond_one_ulp <= {"copysign_"}  # which may take either sign from a NaN
    for name, expected in {"add_": EVERY_HALF + b, "mul_": EVERY_HALF * b, "sqrt_": np.sqrt(EVERY_HALF)}.items():
        np.testing.assert_array_equal(outcome.outputs[name], expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rounding_at_and_beside_every_midpoint(device, strategy):
    halves = np.append(EVERY_HALF[:0x7C00].astype(np.float64), 65536)
    middles = (halves[:-1] + halves[1:]) / 2
    inputs = {}
    for name, wide in (("A", np.float32), ("B", np.float64)):
        near = [np.nextafter(wide(middles), wide(toward)) for toward in (0, middles, np.inf)]
        inputs[name] = np.concatenate([*near, *np.negative(near)])
    spec = ["A: float32[n]", "B: float64[n]", "X = float16(A)", "Y = float16(B)"]
    outputs = assert_verified(device, spec, inputs, f16=strategy).outputs
    assert outputs["X"].tobytes() == inputs["A"].astype(np.float16).tobytes()
    assert outputs["Y"].tobytes() == inputs["B"].astype(np.float16).tobytes()


def test_rounding_to_bfloat16_at_and_beside_every_midpoint(device):
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = bits.view(np.float32).ravel()
    actual = device.run("A: float32[n]; X = bfloat16(A)", {"A": values})["X"]
    numbers = ~np.isnan(values)
    assert actual[numbers].tobytes() == values[numbers].astype(DType.BFLOAT16.numpy).tobytes()
    assert np.isnan(actual[~numbers].astype(np.float32)).all()
