"""Reading and writing tensor files, compared with the readers and writers of NumPy and safetensors."""

import io
import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.files import select_tensor
from kernelpost_schemas.tensors.outputs import create_encoder, describe_output
from kernelpost_schemas.tensors.values import to_json
from tests.support.tensors import SHAPES, assert_bitwise_equal, encode_npy, make_random_tensor, read_tensors

NUMPY_DTYPES = [dtype for dtype in DType if not dtype.is_narrow or dtype is DType.FLOAT16]


@pytest.mark.parametrize("dtype", list(DType))
def test_saved_files_are_read(dtype):
    for shape in SHAPES:
        array = make_random_tensor(dtype, shape)
        assert_bitwise_equal(read_tensors(encode_npy(array))[None], array)
        saved = safetensors.numpy.save({"x": array, "other": np.ones(3)}, metadata={"format": "np"})
        assert_bitwise_equal(read_tensors(saved)["x"], array)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_any_order(dtype, version):
    array = make_random_tensor(dtype, (3, 4, 5))
    swapped = np.asfortranarray(array.byteswap().view(array.dtype.newbyteorder()))
    assert_bitwise_equal(read_tensors(encode_npy(swapped, version=version))[None], array)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_npy(np.array([{}, 1])), "pickled"),
        (pickle.dumps(np.ones(3)), "neither"),
        (b"1,2,3\n4,5,6\n", "neither"),
        (b"", "empty"),
        (encode_npy(np.ones(3, complex)), "'<c16'"),
        (encode_npy(np.array(["a"])), "'<U1'"),
        (encode_npy(np.zeros(2, "i4,f4")), "records"),
        (encode_npy(np.ones(3))[:-1], "23 bytes of data"),
        (encode_npy(np.ones(3)) * 2, "176 bytes of data"),
        (encode_npy(np.ones(3))[:40], "inside its header"),
        (safetensors.numpy.save({"x": np.ones(3)})[:-8], "16 bytes of data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_explained(data, message):
    with pytest.raises(DiagnosedError, match=message):
        read_tensors(data)


def test_selecting_a_tensor_of_a_file():
    assert select_tensor("it", {"weight": 1}, "A") == 1
    assert select_tensor("it", {"A": 1, "B": 2}, "B") == 2
    assert select_tensor("it", {"A": 1, "layer.0": 2}, "A", "layer.0") == 2
    with pytest.raises(DiagnosedError, match="no tensor named `C`"):
        select_tensor("it", {"A": 1, "B": 2}, "C")


def encode_in_chunks(file_format, array, dtype):
    """Encode `array` in chunks that do not align with its rows, as when a large tensor is streamed from the store."""
    file, raw, step = create_encoder(file_format, "é", dtype, array.shape), array.tobytes(), 7 * dtype.itemsize
    chunks = [chunk for start in range(0, len(raw), step) for chunk in file.encode_part(raw[start : start + step])]
    data = b"".join([file.header, *chunks, *file.encode_trailer()])
    assert file.size in (None, len(data))
    assert create_encoder(file_format, "é", dtype, array.shape).encode_all(raw) == data
    return data


@pytest.mark.parametrize("dtype", list(DType))
def test_every_output_format(dtype):
    for shape in [*SHAPES, (3, 2, 700)]:
        array = make_random_tensor(dtype, shape)
        assert encode_in_chunks("raw", array, dtype) == array.tobytes()
        with np.errstate(invalid="ignore"):
            loaded = np.load(io.BytesIO(encode_in_chunks("npy", array, dtype)))
            assert_bitwise_equal(loaded, array if dtype in NUMPY_DTYPES else array.astype(np.float32))
        assert json.loads(encode_in_chunks("json", array, dtype)) == {
            "dtype": dtype,
            "shape": [*shape],
            "data": to_json(array),
        }
        expected = safetensors.deserialize(safetensors.numpy.save({"é": array}))
        assert safetensors.deserialize(encode_in_chunks("safetensors", array, dtype)) == expected


def test_data_is_inline_up_to_4096_elements():
    assert describe_output("j", "A", DType.INT8, (64, 64), bytes(4096)).data == [[0] * 64] * 64
    assert describe_output("j", "A", DType.INT8, (4097,), bytes(4097)).data is None
    assert describe_output("j", "A", DType.INT8, (2**40, 0), b"").data is None
