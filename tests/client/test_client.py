"""The Python client against a real service."""

import pickle
import secrets
import uuid

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelpost
from kernelpost.arrays import get_shared_array, to_array
from kernelpost_schemas.dtypes import DType
from kernelpost_testing.service import running_service

DOUBLE = "A: float32[n]; B = A * 2"
SLOW = "A: float32[n]; B[i] = sum(sin(A[i] + float32(j ^ k)) for j in range(10**7) for k in range(10**7))"


@pytest.mark.parametrize("length", [0, 5, 70_000], ids=["empty", "inline", "binary"])
def test_every_dtype_round_trips_bit_exactly(client, length):
    values = np.random.default_rng(0).integers(-(2**63), 2**63, length)
    inputs = {f"in_{dtype}": (values % 400 / 8 if dtype.is_float else values).astype(dtype.numpy) for dtype in DType}
    spec = [f"in_{dtype}: {dtype}[n]; out_{dtype} = in_{dtype}" for dtype in DType]
    outputs = client.run(spec, inputs).outputs
    for dtype in DType:
        actual, expected = outputs[f"out_{dtype}"], inputs[f"in_{dtype}"]
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
        assert actual.flags.writeable


def test_a_result_is_typed(client):
    result = client.run("A: T[n]; B = -A; t = max(A)", {"A": [0.0, float("inf")]}, dtype=np.float16, verify=True)
    assert result.outputs["B"].tobytes() == np.float16([-0.0, -np.inf]).tobytes()
    assert_array_equal(result.outputs["t"], np.array(np.inf, np.float16), strict=True)
    assert result.status == "succeeded" and result.verification.passed and result.timings.total_ms > 0
    assert result.device.name in [device.name for device in client.devices()]
    assert "B: float16[2]" in repr(result)
    with pytest.raises(KeyError, match=r"its outputs are \['B', 't'\]"):
        result.outputs["C"]


class DLPackOnlyTensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ArrayProtocolTensor:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("a copy is unavoidable")
        return self._array.copy()


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize(
    "wrap",
    [
        DLPackOnlyTensor,
        ArrayProtocolTensor,
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: x.repeat(2, 0)[::2],
        list,
    ],
)
def test_inputs_in_any_container_and_layout(client, wrap, rows):
    x = np.arange(rows * 70, dtype=np.float32).reshape(rows, 70)
    assert_array_equal(client.run("job: f32[r, c]; 值 = -job", {"job": wrap(x)}).outputs["值"], -x)


def test_torch_tensors_are_shared_even_in_bfloat16():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16, requires_grad=True).T
    assert_array_equal(to_array("A", tensor), np.array([[1.5, 3], [2, 4]], ml_dtypes.bfloat16), strict=True)
    get_shared_array(tensor)[0, 1] = 7
    assert tensor[0, 1] == 7


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.ones(2, complex), "complex128"), (np.ma.masked_less([1, 2], 2), "masked"), (object(), "neither a tensor")],
)
def test_invalid_tensors_are_rejected_before_sending(unreachable_url, value, message):
    with pytest.raises(kernelpost.UsageError, match=message):
        kernelpost.Client(unreachable_url).run(DOUBLE, {"A": value})


def test_a_request_error_shows_the_line_with_a_caret(client):
    for call in (client.check, client.run):
        with pytest.raises(kernelpost.RequestError) as caught:
            call(["A: f32[n]", "B = sqroot(A)"], {"A": [1]})
        assert caught.value.code == "unknown-name"
        assert "    | B = sqroot(A)\n    |     ^^^^^^" in str(caught.value)
        assert "`sqrt`" in str(caught.value)


def test_a_run_time_error_shows_the_spec_line(client):
    job = client.submit("A: f32[n]; K: i32[m]\nB[i] = A[K[i]]", {"A": [1], "K": [5]})
    with pytest.raises(kernelpost.JobError, match=r"(?s)index-out-of-bounds.*\| B\[i\] = A\[K\[i\]\]"):
        client.wait(job)


def test_a_mismatch_keeps_its_outputs(client):
    a = np.arange(20_000, dtype=np.float32)
    assert client.run(DOUBLE, {"A": a}, expect={"B": a * 2}).verification.passed
    with pytest.raises(kernelpost.JobError) as caught:
        client.run(DOUBLE, {"A": a}, expect={"B": a * 3})
    assert caught.value.code == "mismatch"
    assert_array_equal(caught.value.result.outputs["B"], a * 2)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_downloaded_outputs_survive_job_deletion(client):
    downloaded, not_downloaded = (
        client.run(DOUBLE, {"A": np.ones(5000)}, download=download) for download in (True, False)
    )
    client.delete(downloaded)
    client.delete(not_downloaded.id)
    assert downloaded.outputs["B"].sum() == 10_000
    with pytest.raises(kernelpost.RequestError):
        not_downloaded.outputs["B"]


def test_waiting_can_time_out_and_a_job_can_be_cancelled(client):
    job = client.submit(SLOW, {"A": [1, 2]})
    try:
        with pytest.raises(kernelpost.WaitTimeoutError, match=job.id):
            client.wait(job, timeout=0.2)
    finally:
        client.cancel(job.id)
    with pytest.raises(kernelpost.JobCancelledError):
        client.wait(job.id)
    statuses = [event.status for event in client.events(job)]
    assert (statuses[0], statuses[-1]) == ("queued", "cancelled")


def test_an_interrupt_cancels_the_job(client, monkeypatch):
    cancelled, cancel = [], client.cancel
    monkeypatch.setattr(client, "cancel", lambda job: cancelled.append(cancel(job)))

    def interrupt(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.run(SLOW, {"A": [1, 2]}, on_progress=interrupt)
    assert client.job(cancelled[0], wait_s=20).status == "cancelled"


def test_an_explicit_idempotency_key_returns_the_same_job(client):
    inputs, key = {"A": np.ones(50_000, np.float32)}, secrets.token_hex()
    assert len({client.submit(DOUBLE, inputs, idempotency_key=key).id for _ in range(2)}) == 1


def test_an_idempotency_key_may_be_a_uuid_but_must_be_printable_ascii(client):
    key = uuid.uuid4()
    assert len({client.submit(DOUBLE, {"A": [1]}, idempotency_key=spelling).id for spelling in (key, str(key))}) == 1
    for invalid_key in "run\n1", "試験":
        with pytest.raises(kernelpost.UsageError, match="idempotency_key"):
            client.submit(DOUBLE, {"A": [1]}, idempotency_key=invalid_key)


def test_check_returns_types_and_shapes(client):
    checked = client.check("A: T[n]; B = A[1:]", dtype="bf16", sizes={"n": np.int64(4)})
    assert (checked.outputs["B"].dtype, checked.outputs["B"].shape) == ("bfloat16", [3])


def test_a_batch_uploads_a_shared_array_once(client, monkeypatch):
    a, uploads, upload = np.arange(20_000, dtype=np.float32), [], client.upload
    monkeypatch.setattr(client, "upload", lambda array: uploads.append(array) or upload(array))
    jobs = [
        {"name": "right", "spec": DOUBLE, "inputs": {"A": a}},
        {"name": "wrong", "spec": DOUBLE, "inputs": {"A": a}, "expect": {"B": a}},
    ]
    batch = client.run_batch(jobs, {"precision": ["wide", "strict"]})
    assert (batch.status, len(uploads)) == ("failed", 1)
    assert batch.names[1] == "right[precision=strict]"
    assert [result.status for result in batch.results] == ["succeeded"] * 2 + ["failed"] * 2
    assert_array_equal(batch.results[0].outputs["B"], a * 2)


def test_the_key_comes_from_the_environment_and_a_missing_device_is_unavailable(monkeypatch):
    secret = "a-secret-that-is-long-enough"
    with running_service(workers=0, api_keys=f"ci:{secret}") as service:
        with pytest.raises(kernelpost.AccessError):
            kernelpost.Client(service.url, retries=0).run(DOUBLE, {"A": np.ones(1 << 22, np.float32)})
        monkeypatch.setenv("KERNELPOST_API_KEY", secret + "\n")
        client = kernelpost.Client(service.url + "/")
        assert list(client.check(DOUBLE).outputs) == ["B"]
        assert secret not in repr(client)
        with pytest.raises(kernelpost.UnavailableError) as caught:
            client.run(DOUBLE, {"A": [1]})
        assert caught.value.code == "no-device"


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://", "http://me:secret@localhost"])
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(kernelpost.UsageError, match="URL") as caught:
        kernelpost.Client(url)
    assert "secret" not in str(caught.value)
