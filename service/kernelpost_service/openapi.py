"""The parts of the OpenAPI document that FastAPI cannot infer, because the routes parse their own bodies.

The tests run every example and fuzz the service against the document, so it must describe every response.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from kernelpost_schemas.batches import BatchRequest, Case
from kernelpost_schemas.jobs import JobEvent
from kernelpost_schemas.problems import PROBLEM_MEDIA_TYPE, Problem
from kernelpost_schemas.request import JobRequest

type Responses = dict[int | str, dict[str, Any]]

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_ERROR_DESCRIPTIONS = {
    401: "The API key is missing or wrong.",
    403: "The service has no keys, and `Host` or `Origin` is not its own.",
    404: "It does not exist, has expired, or belongs to another key.",
    408: "The client stopped sending the body.",
    409: "The job has not ended.",
    410: "The tensor's data has expired.",
    413: "A size exceeds its limit.",
    415: "The body is compressed.",
    422: "The request is wrong; `diagnostics` say how.",
    429: "The key has too many unfinished jobs. See `Retry-After`.",
    503: "No device matches, the queue or the storage is full, or Redis is down. See `Retry-After`.",
}


def _make_reference(model: type) -> dict[str, str]:
    return {"$ref": _REFERENCE_TEMPLATE.format(model=model.__name__)}


def describe_errors(*statuses: int) -> Responses:
    """Return OpenAPI responses that describe a problem document for each of `statuses`."""
    content = {PROBLEM_MEDIA_TYPE: {"schema": _make_reference(Problem)}}
    return {status: {"description": _ERROR_DESCRIPTIONS[status], "content": content} for status in statuses}


COMMON_ERRORS = describe_errors(401, 403, 503)
SUBMIT_ERRORS = describe_errors(404, 408, 410, 413, 415, 422, 429)

PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": "`wait=SECONDS` delays the response until the work ends or that time has passed.",
    "schema": {"type": "string"},
    "example": "wait=30",
}
IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Repeating a key and body returns the first request's record. A different body is a 422.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 255},
}

_GATHER = "A: float16[n]; B: int32[m]; C[i] = A[B[i]]"
_SOFTMAX = "X: T[rows, cols]; Y = softmax(X, axis=-1)"
_DOUBLE = {"spec": "A: T[n]; B = A * 2", "inputs": {"A": [1, 2]}, "expect": {"B": [2, 4]}}
JOB_EXAMPLES = {
    "A gather of halves": {"spec": _GATHER, "inputs": {"A": [0.5, 1.5, 2.5], "B": [2, 0]}},
    "A softmax of generated data, verified": {
        "spec": _SOFTMAX,
        "dtype": "bfloat16",
        "sizes": {"rows": 64, "cols": 256},
        "inputs": {"X": {"random": "normal", "seed": 0}},
        "verify": True,
    },
    "CUDA and PTX without a GPU": {"spec": _GATHER, "target": "cuda", "run": False, "arch": "sm_90", "artifacts": True},
}
BATCH_EXAMPLES = {
    "One job over a matrix": {"name": "double", **_DOUBLE, "matrix": {"dtype": ["float16", "float32"]}},
    "Two jobs": {"jobs": [{**_DOUBLE, "dtype": "int8"}, JOB_EXAMPLES["A gather of halves"]]},
}
CHECK_EXAMPLES = {"A softmax": {"spec": _SOFTMAX, "dtype": "float16", "sizes": {"cols": 256}}}


def _make_json_content(schema: dict[str, Any], examples: dict[str, Any]) -> dict[str, Any]:
    return {
        "application/json": {"schema": schema, "examples": {name: {"value": value} for name, value in examples.items()}}
    }


_BINARY = {"type": "string", "format": "binary"}
_FORM = {
    "schema": {
        "type": "object",
        "description": "`job`, and a `.npy`, `.npz` or `.safetensors` file as `NAME[:KEY]` or `expect.NAME[:KEY]`.",
        "required": ["job"],
        "properties": {"job": _make_reference(JobRequest)},
        "additionalProperties": _BINARY,
    },
    "encoding": {"job": {"contentType": "application/json"}},
}
JOB_BODY = {
    "required": True,
    "content": _make_json_content(_make_reference(JobRequest), JOB_EXAMPLES) | {"multipart/form-data": _FORM},
}
BATCH_BODY = {
    "required": True,
    "content": _make_json_content({"anyOf": [_make_reference(BatchRequest), _make_reference(Case)]}, BATCH_EXAMPLES),
}
CHECK_BODY = {"required": True, "content": _make_json_content(_make_reference(JobRequest), CHECK_EXAMPLES)}
BLOB_BODY = {"required": True, "content": {"application/octet-stream": {"schema": _BINARY}}}

EVENTS_CONTENT = {"text/event-stream": {"example": 'data: {"status":"queued","phase":null,"detail":null}\nid: 1\n\n'}}
JUNIT_CONTENT = {"application/xml": {"schema": {"type": "string", "description": "JUnit XML."}}}
OUTPUT_CONTENT = {
    "application/octet-stream": {"schema": _BINARY},
    "application/json": {
        "schema": {"type": "object", "required": ["dtype", "shape", "data"]},
        "example": {"dtype": "float16", "shape": [2], "data": [2.5, "NaN"]},
    },
}


def build_document(app: FastAPI, *, has_api_keys: bool) -> dict[str, Any]:
    """Return FastAPI's document, with the request models and the security scheme added."""
    document = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    models = (JobRequest, BatchRequest, Problem, JobEvent)
    _, definitions = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE_TEMPLATE)
    schemas = definitions["$defs"] | document["components"]["schemas"]
    # FastAPI adds its own 422 response to every operation with a parameter. This service never sends that schema.
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if "application/json" in operation["responses"].get("422", {}).get("content", {}):
                del operation["responses"]["422"]
            if has_api_keys and path not in ("/healthz", "/readyz"):
                operation["security"] = [{"key": []}]
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document
