"""Which programs are attention, and which keys a mask leaves to a tile of queries."""

import numpy as np
import pytest

from kernelpost_compiler.analysis.attention_masks import KEY, MaskAnalysis, make_region_condition
from kernelpost_compiler.backends.gpu import attention_fma
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Index
from kernelpost_testing.targets import GPU
from tests.compiler.attention_programs import (
    CAUSAL,
    FORMS,
    INPUTS,
    SCORES,
    lower_attention,
    make_masked_spec,
    select_sizes,
)
from tests.compiler.programs import get_template_names, lower_spec

MANUAL = SCORES + "top = max(S, axis=-1, keepdims=True); E = exp(S - top); Z = sum(E, axis=-1, keepdims=True)\n"


@pytest.mark.parametrize(
    "spec",
    [
        *FORMS.values(),
        CAUSAL,
        MANUAL + "Y = E / Z @ V",
        MANUAL + "Y = E @ V / Z",
        MANUAL + "Y = float16(E / Z) @ V",
        MANUAL + "Y = float16(E) @ V / Z",
        SCORES + "Y = transpose(V, (0, 2, 1)) @ transpose(softmax(S), (0, 2, 1))",
    ],
)
def test_attention_is_recognized(spec):
    assert get_template_names(lower_attention(spec, GPU)).count("attention") == 1


@pytest.mark.parametrize(("precision", "is_fused"), [("wide", True), ("fast", True), ("strict", False)])
def test_strict_precision_keeps_a_cast_of_the_probabilities_in_place(precision, is_fused):
    spec = SCORES + "Y = float16(softmax(float32(S))) @ V"
    plan = lower_spec(spec, GPU, sizes=select_sizes(spec), precision=precision)
    assert ("attention" in get_template_names(plan)) == is_fused


def test_each_of_several_attentions_is_recognized():
    spec = SCORES + "Y = softmax(S) @ V + softmax(K @ transpose(Q, (0, 2, 1))) @ V"
    assert get_template_names(lower_attention(spec, GPU)).count("attention") == 2


DECLINED = {
    "probabilities are an output": SCORES + "P = softmax(S); Y = P @ V; return Y, P",
    "the sum is an output": MANUAL + "Y = E @ V / Z; return Y, Z",
    "softmax over the queries": SCORES + "Y = softmax(S, axis=1) @ V",
    "another maximum": SCORES + "E = exp(S - max(2 * S, axis=-1, keepdims=True))\n"
    "Y = E / sum(E, axis=-1, keepdims=True) @ V",
    "another sum": MANUAL + "Y = E / sum(E * E, axis=-1, keepdims=True) @ V",
    "a sum over fewer keys": MANUAL + "Y = E / sum(E[:, :, :100], axis=-1, keepdims=True) @ V",
    "a filter on the product only": SCORES + "P = softmax(S)\n"
    "Y[a, i, c] = sum(P[a, i, j] * V[a, j, c] for j in range(n) if j <= i)",
    "a bias that may fault": SCORES + "B: T[9]; I: i32[h, m, n]; Y = softmax(S + B[I]) @ V",
    "symmetrized scores": INPUTS + "S = Q @ transpose(K, (0, 2, 1)); Y = softmax(S + transpose(S, (0, 2, 1))) @ V",
}


@pytest.mark.parametrize("name", DECLINED)
def test_other_programs_are_declined(name):
    assert "attention" not in get_template_names(lower_attention(DECLINED[name], GPU))


def evaluate_condition(condition, values):
    if isinstance(condition, Index):
        return condition.poly.evaluate_arrays(values)
    operation = {"and": np.logical_and, "or": np.logical_or, "ge": np.greater_equal}[condition.op]
    return operation(*(evaluate_condition(arg, values) for arg in condition.args))


@pytest.mark.parametrize(
    "condition",
    [
        "j <= i",
        "j + 7 < i",
        "j >= 2 * i",
        "j == i",
        "j != i",
        "i < 70",
        "abs(i - j) < 40",
        "~(abs(i - j) <= 40)",
        "j // 32 == i // 32",
        "j // 8 <= i // 48",
        "(j <= i) | (j < 50)",
        "(j <= i) & ((i - j < 40) | (j < 4))",
        "j < L[a]",
        "j <= i + L[a]",
        "j <= i - L[a]",
    ],
)
def test_key_ranges_bound_the_mask(condition, monkeypatch):
    matches = []
    monkeypatch.setattr(attention_fma.FmaAttention, "emit", lambda template: matches.append(template.attention))
    lower_attention(make_masked_spec(condition, "L: i32[h]"), GPU, "float32")
    (attention,) = matches
    analysis: MaskAnalysis = attention.mask_analysis
    (axis,), (queries, keys) = attention.queries.names, np.ogrid[:150, :150]
    expected = np.broadcast_to(eval(condition, {"i": queries, "j": keys, "L": [33], "a": 0}), (150, 150))
    data = dict.fromkeys(analysis.data_symbols.values(), 33)
    regions = [mask.region for mask in attention.masks]

    actual = np.ones((150, 150), bool)
    for region in regions:
        actual &= evaluate_condition(make_region_condition(region), {axis: queries, KEY: keys, **data})
    np.testing.assert_array_equal(actual, expected)
    for first in range(0, 150, 15):
        visible, unmasked = np.ones((2, 150), bool)
        for region in regions:
            ranges = analysis.find_key_ranges(region, {axis: (Poly.of(first), Poly.of(first + 14))}, Poly.of(150))
            for flags, (start, stop) in zip((visible, unmasked), ranges, strict=True):
                flags &= (start.evaluate(data) <= keys[0]) & (keys[0] < stop.evaluate(data))
        tile = expected[first : first + 15]
        assert not tile[:, ~visible].any() and tile[:, unmasked].all()
        if not any(operator in condition for operator in ("|", "~", "!=")):
            np.testing.assert_array_equal([visible, unmasked], [tile.any(axis=0), tile.all(axis=0)])
