"""Tensors as JSON values, as base64, and generated."""

import base64
import json

import numpy as np
import pytest

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import Encoded, Fill, Random
from kernelpost_schemas.tensors.convert import BLOCK_ELEMENTS
from kernelpost_schemas.tensors.generate import generate_tensor
from kernelpost_schemas.tensors.values import from_base64, from_json, to_base64, to_json
from tests.support.tensors import SHAPES, assert_bitwise_equal, make_random_tensor


@pytest.mark.parametrize("dtype", list(DType))
def test_json_and_base64_round_trip(dtype):
    for shape in (), (1,), (7, 300), (2, 0):
        array = make_random_tensor(dtype, shape)
        text = json.dumps(to_json(array), allow_nan=False)
        assert_bitwise_equal(from_json("A", json.loads(text), dtype).array, array)
    for shape in SHAPES:
        array = make_random_tensor(dtype, shape)
        assert_bitwise_equal(from_base64("A", Encoded(**to_base64(array))), array)


def test_spellings_of_non_finite_values():
    array = from_json("A", ["inf", "-Infinity", "nan", "NaN", float("inf"), "+INF"], DType.FLOAT32).array
    assert to_json(array) == ["Infinity", "-Infinity", "NaN", "NaN", "Infinity", "Infinity"]


def test_a_float_in_the_list_does_not_round_its_integers():
    assert from_json("A", [2**62 + 1, 2.0, True], DType.INT64).array.tolist() == [2**62 + 1, 2, 1]


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([[1, 2], [3]], "float32", "ragged: `A[1]` has length 1, but `A[0]` has length 2"),
        ([[1], 2], "float32", "ragged: `A[1]` is not a list"),
        ([1, [2]], "float32", "ragged: `A[1]` is a list"),
        ([[1, None]], "float32", "`A[0, 1]` is null"),
        ([1, "2"], "float32", "`A[1]` is '2', which is not a number"),
        ([{}], "int8", "`A[0]` is {}"),
        ([1, 1.5], "int32", "`A[1]` is 1.5, which int32 cannot hold"),
        ([2**31], "int32", "`A[0]` is 2147483648"),
        ([0, -1], "uint64", "`A[1]` is -1"),
        (["NaN"], "int32", "`A[0]` is nan"),
        (2, "bool", "`A` is 2, which bool cannot hold"),
        ([1.0, 10**400], "float64", "`A[1]` is an integer of over 40 digits"),
        ([[0, 70000]], "float16", "`A[0, 1]` is 70000"),
    ],
)
def test_invalid_values_are_named(value, dtype, message):
    with pytest.raises(DiagnosedError) as caught:
        from_json("A", value, DType(dtype))
    assert message in str(caught.value)
    assert caught.value.diagnostics[0].code == "bad-input"


def test_base64_may_be_wrapped_but_not_corrupt():
    data = bytes(range(200))
    assert (
        from_base64("A", Encoded(dtype="u8", shape=[200], base64=base64.encodebytes(data).decode())).tobytes() == data
    )
    for text, message in ("AAA*", "cannot be read"), ("é", "cannot be read"), ("AAAA", "3 bytes"):
        with pytest.raises(DiagnosedError, match=message):
            from_base64("A", Encoded(dtype="u8", shape=[200], base64=text))


def test_a_nonzero_bool_byte_is_normalized_to_one():
    assert from_base64("A", Encoded(dtype="bool", shape=[3], base64="AAL/")).view(np.uint8).tolist() == [0, 1, 1]


def generate_random(dtype, count=3, name="A", **origin):
    return generate_tensor(name, Random(**origin), DType(dtype), (count,)).array


def test_random_values_never_change():
    """Users' expectations depend on these, so a NumPy release that changes them must fail this test."""
    assert generate_random("float64", random="normal", seed=0).tolist() == [
        0.1257302210933933,
        -0.1321048632913019,
        0.6404226504432821,
    ]
    assert generate_random("float16", random="uniform", seed=0).tolist() == [
        0.63671875,
        0.269775390625,
        0.040985107421875,
    ]
    assert generate_random("int8", random="uniform", low=0, high=10, seed=0).tolist() == [8, 6, 5]


def test_random_values_equal_numpys_across_blocks():
    count = 2 * BLOCK_ELEMENTS + 1
    assert_bitwise_equal(
        generate_random("f16", count, random="normal", seed=7),
        np.random.default_rng(7).standard_normal(count).astype("f2"),
    )
    assert_bitwise_equal(
        generate_random("i64", count, random="uniform", low=-3, high=4, seed=7),
        np.random.default_rng(7).integers(-3, 4, count),
    )


def test_inputs_without_a_seed_differ_by_name():
    first, again, other = (generate_random("float32", name=name, random="normal").tolist() for name in "AAB")
    assert first == again != other


def test_the_whole_range_of_a_type_can_be_drawn():
    assert generate_random("uint64", 100, random="uniform", high=2**64).max() > 2**63
    assert set(generate_random("bool", 100, random="uniform").tolist()) == {False, True}


@pytest.mark.parametrize(
    ("dtype", "origin"),
    [
        ("int32", Random(random="normal")),
        ("int32", Random(random="uniform")),
        ("int8", Random(random="uniform", high=129)),
        ("int8", Random(random="uniform", low=3, high=3)),
        ("int8", Random(random="uniform", high=2.5)),
        ("int8", Random(random="uniform", high=float("nan"))),
        ("float16", Random(random="uniform", high=1e6)),
        ("float32", Random(random="uniform", low=2)),
        ("float64", Random(random="uniform", low=-1e308, high=1e308)),
        ("uint8", Fill(fill=-1)),
    ],
)
def test_an_invalid_generator_is_rejected_for_any_shape(dtype, origin):
    with pytest.raises(DiagnosedError, match="`A"):
        generate_tensor("A", origin, DType(dtype), (0,))


def test_a_fill_counts_each_underflow():
    assert generate_tensor("A", Fill(fill=1e-30), DType.FLOAT16, (2, 3)).underflows == 6
