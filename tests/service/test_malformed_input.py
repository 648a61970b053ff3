"""Mutation fuzzing of files and requests: each is accepted or gets diagnostics, and none causes a crash.

For a longer run, with the slowest case's time: python -m tests.service.test_malformed_input 20000
"""

import json
import random
import sys
import time
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.task import Task
from kernelpost_schemas.tensors import sources
from kernelpost_schemas.tensors.files import parse_header
from kernelpost_schemas.tensors.values import to_base64
from kernelpost_service.settings import ServiceSettings
from kernelpost_service.submission import validation
from kernelpost_service.submission.files import TensorFile
from tests.support.tensors import encode_npy

LIMITS = ServiceSettings(host="localhost", max_job_bytes=1 << 20).request_limits
X = np.arange(6).reshape(2, 3)
FILES = [
    *(encode_npy(X.astype(dtype)) for dtype in ("f2", ">f8", "?", "u8")),
    encode_npy(np.asfortranarray(X), version=(2, 0)),
    safetensors.numpy.save({"A": X.astype("f4"), "B": X}, metadata={"format": "np"}),
    safetensors.numpy.save({"only": X.astype("i1")}),
]
SPEC = "A: T[r, c]; B = A + A"
TENSORS = [
    X.tolist(),
    [[0.5, "NaN", 1e-9]] * 2,
    to_base64(X.astype("f4")),
    {"dtype": "f16", "shape": [2, 3], "data": X.tolist()},
    {"fill": 1},
    {"random": "normal", "seed": 1},
    {"random": "uniform", "low": 0, "high": 5},
]
DTYPES = ["bool", "int8", "uint64", "e4m3", "float16", "bfloat16", "float64"]
TOKENS = [
    *b"0 -1 1e999 NaN null true None () [] {} , : \" ' \\ \\u0000 \\ud800 O V2 V1 f16 c8 U9 BF16 \xff L j".split(),
    *(b"9" * 20, b"9" * 5000, b"(" * 300, b"[" * 300, b"-" * 3000, b"9223372036854775807, 0", b"1," * 70),
]
VALUES = [
    *(None, True, -1, 0, 0.5, 2**31, 2**52, 2**64, -(10**400), 1e308, float("nan"), float("-inf"), "", "x" * 5000),
    *("\0", "{a}", "-inf", [], [[]], [None], [1, [2]], [0, 2**52, 2**52], [1] * 70, {}, {"": {}}, *TENSORS, *DTYPES),
]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset, token = rng.randrange(len(data) + 1), rng.choice(TOKENS)
        span, new = rng.choice([(1, rng.randbytes(1)), (0, token), (len(token), token), (3, b""), (len(data), b"")])
        data[offset : offset + span] = new
    return bytes(data)


def mutate_header(rng, data):
    """Mutate a file's header and correct its length field, so that the mutation reaches the header parser."""
    length_slice = slice(8, 10 if data[6] == 1 else 12) if data.startswith(b"\x93") else slice(0, 8)
    end = length_slice.stop + int.from_bytes(data[length_slice], "little")
    text = data[length_slice.stop : end].rstrip()
    header = mutate_bytes(rng, text)
    if not data.startswith(b"\x93") and rng.random() < 0.5:
        header = json.dumps(mutate_json_value(rng, json.loads(text))).encode()
    length = len(header).to_bytes(length_slice.stop - length_slice.start, "little")
    return data[: length_slice.start] + length + header + data[end:]


def mutate_json_value(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json_value(rng, value[key])
    return value


def make_case(seed):
    """Return a validation function, a JSON body, and a file or None."""
    rng = random.Random(seed)
    request = {"spec": SPEC, "dtype": rng.choice(DTYPES)}
    if seed % 2:
        return (
            validation.validate_job,
            json.dumps(request).encode(),
            rng.choice([mutate_bytes, mutate_header])(rng, rng.choice(FILES)),
        )
    request |= {"sizes": {"r": 2, "c": 3}, "inputs": {"A": rng.choice(TENSORS)}, "expect": {"B": rng.choice(TENSORS)}}
    request |= rng.choice([{}, {}, {"tolerance": {"B": {"ulp": 1}}, "timeout_s": 1, "target": "auto", "run": True}])
    validate = rng.choice(
        [validation.validate_job, validation.validate_job, validation.check_spec, validation.validate_batch]
    )
    if validate is validation.validate_batch:
        request = {"jobs": [{**request, "name": "a", "matrix": {"sizes.r": [2]}}], "matrix": {"f16": ["auto"]}}
    if rng.random() < 0.3:
        return validate, mutate_bytes(rng, json.dumps(request).encode()), None
    return validate, json.dumps(mutate_json_value(rng, request)).encode(), None


def run_case(validate, body, data):
    """Return the error code or "accepted". The tensors of an accepted job must load as they do on a worker."""
    try:
        files = {} if data is None else {"A": TensorFile("the file", parse_header("the file", data, len(data)), data)}
        result = validate(validation.RawRequest(body, files, {}, LIMITS, on_event_loop=False))
    except DiagnosedError as error:
        data_diagnostics = (
            diagnostic for diagnostic in error.diagnostics if diagnostic.code in ("bad-request", "bad-input")
        )
        assert all(len(diagnostic.model_dump_json()) < 2000 for diagnostic in data_diagnostics), (
            "a diagnostic echoes too much of the input"
        )
        return error.diagnostics[0].code
    if validate is validation.validate_job:
        task = Task.model_validate_json(result.task.model_dump_json())
        for named_sources, allow_overflow in (task.inputs, False), (task.expect, True):
            for name, source in named_sources.items():
                array = sources.load_tensor(name, source, result.inline_data, allow_overflow=allow_overflow).array
                assert (array.dtype, array.shape) == (source.dtype.numpy, source.shape)
    return "accepted"


@pytest.mark.filterwarnings("error")
def test_malformed_input_produces_only_diagnostics():
    outcomes = Counter(run_case(*make_case(seed)) for seed in range(2000))
    assert {"accepted", "bad-input", "bad-request", "limit-exceeded", "shape-mismatch"} <= outcomes.keys()
    assert "internal" not in outcomes


def main(count):
    outcomes, max_seconds = Counter(), 0.0
    for seed in range(count):
        case, start_time = make_case(seed), time.process_time()
        try:
            outcomes[run_case(*case)] += 1
        except Exception as crash:
            outcomes["CRASH"] += 1
            print(f"seed {seed}: {crash!r:.300}")
        max_seconds = max(max_seconds, time.process_time() - start_time)
    print(f"{dict(outcomes)}; the slowest took {1e3 * max_seconds:.0f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]))
