"""Checkpoints and archives through every interface: HTTP, the Python client, the command line and suites."""

import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelpost
from kernelpost.tensor_files import TensorReference, read_tensor
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.files import make_safetensors_header
from kernelpost_testing.api import ApiClient, assert_problem
from tests.support.tensor_files import FILE_WRITERS, make_checkpoint, make_compressed_npz

DOUBLE = "A: float32[n]; B = A * 2"
KEY = "h.0/kernel:0"
VALUES = np.float32([1, 2, 3])


@pytest.fixture
def api(service):
    with ApiClient(service.url) as connection:
        yield connection


@pytest.fixture(params=FILE_WRITERS)
def model(request, write_file):
    """A file with `A` = [1, 2, 3], `KEY` = -A, `doubled` = 2 * `KEY`, and tensors of unsupported types."""
    return write_file(request.param, FILE_WRITERS[request.param]({"A": VALUES, KEY: -VALUES, "doubled": -2 * VALUES}))


def run_cli_job(cli, *arguments, spec=DOUBLE):
    """Return the values of the output `B`, and standard error."""
    result = cli("run", "-", "--json", *arguments, input=spec)
    return json.loads(result.stdout)["outputs"]["B"]["data"], result.stderr


@pytest.mark.parametrize("length", [3, 300_000], ids=["in memory", "in the store"])
@pytest.mark.parametrize("file_name", FILE_WRITERS)
def test_forms_and_blobs_select_by_name_or_key(api, file_name, length):
    array = np.random.default_rng(0).random(length, np.float32)
    data = FILE_WRITERS[file_name]({"A": array, KEY: -array})
    assert_array_equal(api.download_output(api.run_job(files={"A": data})), 2 * array)
    assert_array_equal(api.download_output(api.run_job(files={f"A:{KEY}": data})), -2 * array)
    blob = api.upload_blob(data)
    assert_array_equal(api.download_output(api.run_job(inputs={"A": blob})), 2 * array)
    assert_array_equal(api.download_output(api.run_job(inputs={"A": blob | {"tensor": KEY}})), -2 * array)

    assert api.get(f"/v1/blobs/{blob['blob']}").json()["unsupported"]["spectrum"] in ("C64", "<c8")
    for reply in api.post_job(files={"A:spectrum": data}), api.post_job(inputs={"A": blob | {"tensor": "spectrum"}}):
        assert "`spectrum` in" in assert_problem(reply, 422, "bad-input")["message"]


def test_the_only_supported_tensor_does_not_stand_in_for_an_unsupported_one(api):
    reply = api.post_job("packed: f32[n]; B = packed", files={"packed": make_checkpoint({"bias": VALUES})})
    assert "'F4'" in assert_problem(reply, 422, "bad-input")["message"]


def test_python_uploads_and_reads_files(client, model):
    for path in model, str(model):
        blob = client.upload(path)
        assert client.run(DOUBLE, {"A": blob}).outputs["B"].tolist() == [2, 4, 6]
    assert client.run(DOUBLE, {"A": blob | {"tensor": KEY}}).outputs["B"].tolist() == [-2, -4, -6]
    assert client.run(DOUBLE, {"A": model}).outputs["B"].tolist() == [2, 4, 6]
    job = {"spec": DOUBLE, "inputs": {"A": Path(f"{model}:{KEY}")}, "expect": {"B": [-2, -4, -6]}}
    assert client.run_batch([job]).status == "succeeded"


@pytest.mark.parametrize(
    ("value", "message"),
    [("absent.npy", "absent.npy: No such"), (".", "directory"), ([1], "not list"), (io.BytesIO(), "not BytesIO")],
)
def test_upload_explains_what_it_cannot_take(unreachable_url, value, message):
    with pytest.raises(kernelpost.UsageError, match=message):
        kernelpost.Client(unreachable_url).upload(value)


def test_uploading_an_empty_file_is_explained(client, write_file):
    with pytest.raises(kernelpost.RequestError, match="is empty"):
        client.upload(write_file("empty.npy", b""))


def test_the_command_line_selects_by_name_or_key(cli, model):
    assert run_cli_job(cli, "-i", f"A={model}")[0] == [2, 4, 6]
    assert run_cli_job(cli, "-i", f"A={model}:{KEY}")[0] == [-2, -4, -6]
    values, stderr = run_cli_job(cli, "-i", model)
    assert values == [2, 4, 6] and "does not use 6 of its 7 tensors" in stderr
    spec = "A: f32[n]; doubled: f32[n]; B = A + doubled"
    assert run_cli_job(cli, "-i", model, "-i", "A=[10, 10, 10]", spec=spec)[0] == [8, 6, 4]


def test_the_command_line_explains_a_wrong_selection(cli, model):
    def get_error(*arguments):
        return cli("run", "-", *arguments, input="W: f32[n]; B = W", status=2).stderr

    assert f"--input NAME={model}:KEY" in get_error("-i", model, "--random", "-s", "n=3")
    assert f"select one with {model}:KEY" in get_error("-i", f"W={model}")
    assert f"did you mean `{KEY}`" in get_error("-i", f"W={model}:h.0/kernel")
    assert "`spectrum` in this file holds elements of type" in get_error("-i", f"W={model}:spectrum")
    assert f"write NAME={model}:A" in get_error("-i", f"{model}:A")


def test_a_suite_selects_by_name_or_key(cli, write_file, model):
    by_name = f"spec: '{DOUBLE}'\ninputs: {{A: ../{model}}}\nexpect: {{B: [2, 4, 6]}}"
    by_key = f"spec: '{DOUBLE}'\ninputs:\n  A: ../{model}:{KEY}\nexpect:\n  B: ../{model}:doubled"
    assert "2 passed" in cli("test", write_file("suite/a.yaml", f"{by_name}\n---\n{by_key}")).stdout
    assert "[-2., -4., -6.]" in cli("run", write_file("suite/b.yaml", by_key)).stdout


def test_outputs_are_saved_as_npz(cli, write_file):
    cli("run", "-", "-i", "A=[1.5]", "-o", "out.npz", input="A: bf16[n]; file = A * 2; count = sum(A > 0)")
    with np.load("out.npz") as saved:
        assert_array_equal(saved["file"], np.float32([3]), strict=True)
        assert_array_equal(saved["count"], np.array(1), strict=True)


def test_a_local_header_may_exceed_the_limit_of_the_service(write_file):
    path = write_file("lora.safetensors", make_checkpoint({"A": VALUES}, {"thumbnail": "x" * (2 << 20)}))
    assert_array_equal(read_tensor(TensorReference(path), "A"), VALUES)


def test_unused_tensors_are_not_loaded(write_file):
    entries = json.loads(make_safetensors_header("A", DType.FLOAT32, (3,))[8:])
    entries["unused"] = {"dtype": "U8", "shape": [1 << 30], "data_offsets": [12, 12 + (1 << 30)]}
    header = json.dumps(entries).encode()
    sparse = write_file("large.safetensors", len(header).to_bytes(8, "little") + header + VALUES.tobytes())
    with sparse.open("ab") as stream:
        stream.truncate(sparse.stat().st_size + (1 << 30))
    archive = write_file("large.npz", make_compressed_npz({"A": VALUES, "unused": np.zeros(1 << 24, "u1")}))
    tracemalloc.start()
    try:
        for path in sparse, archive:
            assert_array_equal(read_tensor(TensorReference(path), "A"), VALUES)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
