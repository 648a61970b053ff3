"""Reading `.npz` archives, compared with the arrays that NumPy saved."""

import io
import random
import zipfile

import numpy as np
import pytest

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors.files import view_tensor
from kernelpost_schemas.tensors.npz import NpzArchive
from tests.support.tensor_files import make_compressed_npz, make_npz
from tests.support.tensors import SHAPES, assert_bitwise_equal, encode_npy, make_random_tensor


def read_npz(data):
    archive = NpzArchive("the file", io.BytesIO(data))
    return {
        key: view_tensor(b"".join(archive.read_chunks(key)), layout.model_copy(update={"offset": 0}))
        for key, layout in archive.tensors.items()
        if isinstance(layout, Layout)
    }


def make_zip(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("make_file", [make_npz, make_compressed_npz])
def test_every_dtype_and_shape_is_read(make_file):
    arrays = {f"{dtype}{shape}": make_random_tensor(dtype, shape) for dtype in DType for shape in SHAPES}
    arrays["large"] = make_random_tensor(DType.INT32, (700, 900))
    actual = read_npz(make_file(arrays | {"swapped": np.asfortranarray(arrays["large"], ">i4")}))
    for key, expected in arrays.items():
        assert_bitwise_equal(actual[key], expected)
    assert_bitwise_equal(actual["swapped"], arrays["large"])


def test_members_that_archivers_add_are_ignored():
    data = make_zip({"a.npy": encode_npy([1.5]), "__MACOSX/._a.npy": b"\0\5", "README": b"text"})
    assert {key: array.tolist() for key, array in read_npz(data).items()} == {"a": [1.5]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(make_zip({"model/data.pkl": b""}), "PyTorch", id="pytorch"),
        pytest.param(make_zip({"a.npy": encode_npy([1.0])[:-1]}), "7 bytes of data", id="short member"),
        pytest.param(make_zip({"a.npy": encode_npy([1.0])})[:-30], "zip structure", id="truncated"),
        pytest.param(make_zip({"a.npy": encode_npy([1.0])}, zipfile.ZIP_BZIP2), "another method", id="bzip2"),
        pytest.param(make_zip({f"{index:060000}": b"" for index in range(20)}), "over the limit", id="directory"),
    ],
)
def test_an_invalid_archive_is_explained(data, message):
    with pytest.raises(DiagnosedError, match=message):
        read_npz(data)


@pytest.mark.parametrize("make_file", [make_npz, make_compressed_npz])
def test_corruption_gives_a_diagnostic_or_the_original_values(make_file):
    expected = np.arange(5000, dtype="i2") % 7
    original, rng, error_count = make_file({"A": expected}), random.Random(0), 0
    for _ in range(400):
        data = bytearray(original)
        data[rng.randrange(-600, 600)] ^= 1 << rng.randrange(8)
        try:
            assert_bitwise_equal(read_npz(bytes(data)).get("A", expected), expected)
        except DiagnosedError:
            error_count += 1
    assert error_count > 50
