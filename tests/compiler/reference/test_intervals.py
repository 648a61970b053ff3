"""An operation's interval holds its result for every choice of operands from theirs."""

import numpy as np
import pytest

from kernelpost_compiler.ir.ops import OPS, TypeRule
from kernelpost_compiler.reference import conversions, intervals
from kernelpost_compiler.reference.folds import Fold
from kernelpost_compiler.reference.reducers import ArgExtremum, Extremum, Product
from kernelpost_compiler.reference.sum_error import SumKind
from kernelpost_compiler.reference.sums import FloatSum, IntegerSum
from kernelpost_compiler.reference.value import Rules, find_permitted, make_exact, make_interval, select_values
from kernelpost_schemas.dtypes import DType
from tests.fuzz.random_tensors import make_random_tensor

BOUNDS = Rules(bounds=True)
ACCEPTS = {
    DType.FLOAT32: (TypeRule.ANY, TypeRule.NUMBER, TypeRule.FLOAT, TypeRule.COMPARE, TypeRule.CLASSIFY, TypeRule.WHERE),
    DType.INT8: (TypeRule.ANY, TypeRule.NUMBER, TypeRule.BITS, TypeRule.INTEGER, TypeRule.COMPARE),
    DType.UINT8: (TypeRule.ANY, TypeRule.NUMBER, TypeRule.BITS, TypeRule.INTEGER, TypeRule.COMPARE),
    DType.BOOL: (TypeRule.ANY, TypeRule.BITS, TypeRule.COMPARE),
}


def make_random_interval(rng, dtype, shape=(6000,)):
    """A random interval, and values from it. Some are points, some narrow, some wide, and some may be NaN."""
    points = make_random_tensor(rng, dtype, (5, *shape), "normal")
    extreme = np.where(
        rng.random(points.shape) < 0.5, make_random_tensor(rng, dtype, points.shape, "edges"), points * 9
    )
    points = np.where(rng.random(shape) < 0.3, extreme, points).astype(dtype.numpy)
    nearby = points[0] + (rng.random(points.shape) * rng.choice([0, 0, 1e-6, 0.1, 2], shape)).astype(dtype.numpy)
    points = np.where(rng.random(shape) < 0.7, nearby, points)
    has_nan = np.isnan(points).any(0) if dtype.is_float else None
    return make_interval(points[0], np.fmin.reduce(points), np.fmax.reduce(points), has_nan), points


def assert_contains(value, result, *operands):
    outside = np.flatnonzero(~find_permitted(value, result))
    assert not outside.size, [array[..., outside[0]] for array in (result, value.low, value.high, *operands)]


@pytest.mark.parametrize(("name", "dtype"), [(n, d) for d in ACCEPTS for n in OPS if OPS[n].type_rule in ACCEPTS[d]])
def test_operations(name, dtype):
    op, rng = OPS[name], np.random.default_rng(1)
    types = [DType.BOOL if name == "where" else dtype] + [dtype] * (op.arity - 1)
    values, samples = zip(*[make_random_interval(rng, each) for each in types], strict=True)
    value = intervals.apply_operation(op, values, BOUNDS)
    for operands in zip(*samples, strict=True):
        assert_contains(
            value, intervals.apply_operation(op, [make_exact(x) for x in operands], Rules()).best, *operands
        )


@pytest.mark.parametrize("source", [DType.FLOAT64, DType.FLOAT32, DType.INT8, DType.UINT16, DType.BOOL])
def test_casts(source):
    value, samples = make_random_interval(np.random.default_rng(2), source)
    for dtype in DType:
        converted = conversions.convert_value(value, dtype)
        for sample in samples:
            assert_contains(converted, conversions.convert_value(make_exact(sample), dtype).best, sample)


def _reduce_in_two_blocks(kind, terms):
    present = make_exact(np.ones(terms.best.shape, bool))
    dtype, parts = terms.best.dtype, (slice(0, 1), slice(1, 4))
    block_size = [[value.map(lambda array, part=part: array[part]) for value in (terms, present)] for part in parts]
    if kind == "sum":
        reducer = FloatSum(dtype, BOUNDS, SumKind()) if terms.is_float else IntegerSum(dtype, BOUNDS)
        for block, mask in block_size:
            reducer.add_products([block], [mask], Fold(block.best.shape, (0,)))
    elif kind.startswith("arg"):
        reducer = ArgExtremum(dtype, BOUNDS, is_maximum=kind == "argmax")
        for part, (block, mask) in zip(parts, block_size, strict=True):
            reducer.add_terms(block, mask, np.indices(terms.best.shape)[0][part])
    else:
        reducer = Product(dtype, BOUNDS) if kind == "prod" else Extremum(dtype, BOUNDS, is_maximum=kind == "max")
        for block, mask in block_size:
            reducer.add_terms(select_values(mask, block, reducer.identity), Fold(block.best.shape, (0,)))
    return reducer.get_result()


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64, DType.INT64])
@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min", "argmax", "argmin"])
def test_reductions_in_any_order(kind, dtype):
    rng = np.random.default_rng(3)
    terms, samples = make_random_interval(rng, dtype, (4, 20000))
    value = _reduce_in_two_blocks(kind, terms)
    for sample in samples:
        ordered = sample if kind.startswith("arg") else rng.permutation(sample)
        assert_contains(value, getattr(np, kind)(ordered, axis=0), ordered)
