"""Every encoding of an input, and every format of an output."""

import hashlib
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from kernelpost_schemas.tensors.values import to_base64
from kernelpost_testing.api import DOUBLE_SPEC, WAIT_HEADERS, assert_problem
from tests.support.tensors import assert_bitwise_equal, encode_npy

NEGATE_SPEC = "A: float16[r, c]; B = -A"
INPUT_ENCODERS = {
    "values": lambda api, x: {"inputs": {"A": x.tolist()}},
    "base64": lambda api, x: {"inputs": {"A": to_base64(x.astype("f4"))}},
    "npy": lambda api, x: {"files": {"A": encode_npy(x)}},
    "npy of swapped doubles by column": lambda api, x: {"files": {"inputs.A": encode_npy(np.asfortranarray(x, ">f8"))}},
    "safetensors": lambda api, x: {"files": {"A": safetensors.numpy.save({"0": np.ones(1, "i1"), "A": x})}},
    "blob": lambda api, x: {"inputs": {"A": api.upload_blob(encode_npy(x.astype("f4")))}},
    "one tensor of a blob": lambda api, x: {
        "inputs": {"A": api.upload_blob(safetensors.numpy.save({"A": -x, "w.0": x})) | {"tensor": "w.0"}}
    },
}


@pytest.mark.parametrize("encoding", INPUT_ENCODERS)
@pytest.mark.parametrize("shape", [(3, 5), (701, 803)])
def test_each_input_encoding(api, encoding, shape):
    x = np.random.default_rng(0).integers(-999, 999, shape).astype("f2") / np.float16(8)
    assert_bitwise_equal(api.download_output(api.run_job(NEGATE_SPEC, **INPUT_ENCODERS[encoding](api, x))), -x)


@pytest.mark.parametrize("shape", [(2, 3), (1100, 501), (4, 0)])
def test_each_output_format(api, shape):
    x = np.random.default_rng(0).standard_normal(shape).astype(ml_dtypes.bfloat16)
    job = api.run_job("A: bfloat16[r, c]; é = -A", files={"A": encode_npy(x)})
    url = job["outputs"]["é"]["url"]
    assert_bitwise_equal(api.download_output(job, "é"), -x.astype("f4"))
    assert api.get(url, params={"format": "raw"}).content == (-x).tobytes()
    assert api.get(url, params={"format": "json"}).json()["data"] == (-x).astype("f8").tolist()
    ((name, saved),) = safetensors.deserialize(api.get(url, params={"format": "safetensors"}).content)
    assert (name, saved["dtype"], saved["shape"], saved["data"]) == ("é", "BF16", [*shape], (-x).tobytes())


def test_a_misspelled_output_or_format_gets_a_suggestion(api):
    url = api.run_job("A: int8; total = A + 1", {"A": 1})["outputs"]["total"]["url"]
    assert "`total`" in assert_problem(api.get(url + "s"), 404, "not-found")["hint"]
    assert "`safetensors`" in assert_problem(api.get(url + "?format=safetensor"), 422, "bad-request")["hint"]


def test_many_files_and_values_in_one_form(api):
    spec = "job: int32[n]; µ: int32[n]; C: int32[n]; D: int32[n]; E: int32; B = job + µ + C + D + E"
    x = np.arange(150_000, dtype="i4")
    files = {
        "inputs.job": encode_npy(x),
        "µ": encode_npy(2 * x),
        "C": encode_npy(3 * x),
        "expect.B": encode_npy(6 * x + 30),
    }
    assert api.run_job(spec, {"D": {"fill": 10}, "E": 20}, files=files)["verification"]["passed"]


@pytest.mark.parametrize(
    ("fill", "doubled"), [(float("nan"), "NaN"), (float("-inf"), "-Infinity"), ("inf", "Infinity")]
)
def test_a_fill_may_be_non_finite(api, fill, doubled):
    assert api.run_job(inputs={"A": {"fill": fill}}, sizes={"n": 1})["outputs"]["B"]["data"] == [doubled]


def test_an_output_is_accepted_as_an_input(api):
    for shape, data in ([2, 2], [1, 2, 3, "NaN"]), ([0, 3], []):
        once = api.run_job(NEGATE_SPEC, {"A": {"dtype": "f32", "shape": shape, "data": data}})["outputs"]["B"]
        twice = api.run_job(NEGATE_SPEC, {"A": once})["outputs"]["B"]
        assert (twice["shape"], [x for row in twice["data"] for x in row]) == (shape, data)
    transposed = {"dtype": "f32", "shape": [2, 1], "data": [[1, 2]]}
    assert (
        "[1, 2], not [2, 1]"
        in assert_problem(api.post_job(NEGATE_SPEC, {"A": transposed}), 422, "bad-input")["message"]
    )


def test_independent_errors_are_reported_together_with_their_lines(api):
    response = api.post_job("A: int8[n]\nweights: int8[n]\nB = A + weights", {"A": [1, 300], "weigths": [1, 2]})
    unknown, invalid, missing = response.json()["diagnostics"]
    assert "`weights`" in unknown["hint"]
    assert (invalid["line"], invalid["message"]) == (1, "`A[1]` is 300, which int8 cannot hold")
    assert (missing["line"], missing["message"]) == (2, "the input `weights` is missing")


def test_spec_errors_precede_input_errors(api):
    assert_problem(api.post_job("A: f32[n]; B = sqr(A)"), 422, "unknown-name")


def test_an_out_of_range_value_is_reported_in_a_file_of_any_size(api):
    x = np.zeros((400, 400))
    x[1, 2] = 70000
    assert (
        "`A[1, 2]`"
        in assert_problem(api.post_job(NEGATE_SPEC, files={"A": encode_npy(x[:3])}), 422, "bad-input")["message"]
    )
    (diagnostic,) = api.post_job(NEGATE_SPEC, files={"A": encode_npy(x)}).json()["diagnostics"]
    assert (diagnostic["code"], "`A[1, 2]`" in diagnostic["message"]) == ("bad-input", True)


@pytest.mark.parametrize("encoding", ["values", "npy", "blob"])
def test_inputs_that_underflow_are_reported(api, encoding):
    job = api.run_job(NEGATE_SPEC, **INPUT_ENCODERS[encoding](api, np.array([[1e-9, 1, 1e-10]])), verify=True)
    (diagnostic,) = (diagnostic for diagnostic in job["diagnostics"] if diagnostic["code"] == "underflow")
    assert "2" in diagnostic["message"]


def test_expectations_are_validated_on_submission(api):
    assert (
        "[3]"
        in assert_problem(api.post_job(inputs={"A": [1]}, expect={"B": [1, 2, 3]}), 422, "shape-mismatch")["message"]
    )
    assert "`C`" in assert_problem(api.post_job(inputs={"A": [1]}, expect={"C": [1]}), 422, "bad-input")["message"]
    assert (
        "`C`"
        in assert_problem(api.post_job(inputs={"A": [1]}, tolerance={"C": {"ulp": 1}}), 422, "bad-input")["message"]
    )


def test_expectations_may_overflow_be_generated_or_be_empty(api):
    assert api.run_job("A: f16[n]; B = A * 2", {"A": [60000]}, expect={"B": [120000]})["verification"]["passed"]
    assert api.run_job(inputs={"A": [2, 2]}, expect={"B": {"fill": 4}})["verification"]["passed"]
    assert api.run_job(NEGATE_SPEC, {"A": {"fill": 1}}, sizes={"r": 0, "c": 3}, expect={"B": []})["verification"][
        "passed"
    ]


def test_an_8_bit_float_that_numpy_saved_is_not_guessed(api):
    files = {"A": encode_npy(np.array([1.5], ml_dtypes.float8_e4m3fn))}
    assert api.run_job("A: e4m3[n]; B = float32(A)", files=files)["outputs"]["B"]["data"] == [1.5]
    assert "which type" in assert_problem(api.post_job(files=files), 422, "bad-input")["message"]


def test_malformed_forms_are_rejected(api):
    job, file = ("job", (None, json.dumps({"spec": DOUBLE_SPEC}))), ("A", encode_npy([1.0]))
    assert "no `job` part" in assert_problem(api.post("/v1/jobs", files=[file]), 422, "bad-request")["message"]
    assert "two parts" in assert_problem(api.post("/v1/jobs", files=[file, job, file]), 422, "bad-request")["message"]
    assert "twice" in assert_problem(api.post_job(inputs={"A": [1]}, files=dict([file])), 422, "bad-input")["message"]
    request = api.build_request("POST", "/v1/jobs", files=[file, job])
    headers = {"Content-Type": request.headers["content-type"], **WAIT_HEADERS}
    assert api.post("/v1/jobs", content=request.read(), headers=headers).status_code == 200
    assert_problem(api.post("/v1/jobs", content=request.read()[:-20], headers=headers), 422, "bad-request")
    assert_problem(
        api.post("/v1/jobs", content=request.read(), headers={"Content-Type": "multipart/form-data"}),
        422,
        "bad-request",
    )


def test_a_rejected_upload_is_discarded(api):
    before, data = api.get_metric("kernelpost_stored_bytes"), encode_npy(np.ones(1 << 20, "f4"))
    assert_problem(api.post_job("A: f32[n]; B = sqr(A)", files={"A": data}), 422, "unknown-name")
    assert_problem(api.post_job(files={"A": data[:-1]}), 422, "bad-input")
    assert_problem(api.post_job(files={"A": data}, device="abacus"), 503, "no-device")
    assert "SHA-256" in assert_problem(api.put("/v1/blobs/" + "0" * 64, content=data), 422, "bad-input")["message"]
    assert api.get_metric("kernelpost_stored_bytes") < before + (1 << 20)


def test_a_blob_is_stored_once_and_outlives_its_jobs(api):
    data = encode_npy(np.arange(7, dtype="i2"))
    url = f"/v1/blobs/{hashlib.sha256(data).hexdigest()}"
    inputs = {"A": {"blob": url[-64:].upper()}}
    assert api.head(url).status_code == 404
    assert url in assert_problem(api.post_job(inputs=inputs), 404, "bad-input")["hint"]
    assert [api.put(url, content=data).status_code for _ in "12"] == [201, 200]
    assert api.get(url).json()["tensors"] == [{"name": None, "dtype": "int16", "shape": [7]}]
    for _ in "12":
        job = api.run_job(inputs=inputs)
        assert job["outputs"]["B"]["data"] == list(range(0, 14, 2))
        api.delete(f"/v1/jobs/{job['id']}")
