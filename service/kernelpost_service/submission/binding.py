"""Binds a request's tensors to its spec's inputs and outputs, and builds the submission.

Independent errors are reported together, with the spec's errors first.
"""

import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

from kernelpost_compiler import frontend
from kernelpost_schemas.check import CheckedTensor
from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic, suggest_name
from kernelpost_schemas.request import JobOptions, JobRequest
from kernelpost_schemas.task import Task
from kernelpost_schemas.tensors.convert import validate_shape
from kernelpost_schemas.tensors.outputs import get_list_extents
from kernelpost_schemas.validation import MAX_DIAGNOSTICS
from kernelpost_service.http_errors import format_byte_count, make_too_large_error
from kernelpost_service.settings import RequestLimits
from kernelpost_service.submission import signatures
from kernelpost_service.submission.files import TensorFile
from kernelpost_service.submission.tensors import InlineDataPacker, ParsedTensor, merge_file_parts, parse_tensor
from kernelpost_store import Capability, Submission

_NATIVE_HALF: frozenset[Capability] = frozenset({"native_half"})


class BoundTensors(NamedTuple):
    signature: signatures.Signature
    inputs: dict[str, ParsedTensor]
    expect: dict[str, ParsedTensor]


def bind_tensors(
    request: JobRequest, files: Mapping[str, TensorFile], blobs: Mapping[str, TensorFile], *, require_complete: bool
) -> BoundTensors:
    """Parse the inputs and expectations, and check the spec against their shapes.

    With `require_complete`, a missing input or an unbound size is an error.
    """
    request_inputs, request_expect = merge_file_parts(request, files)
    declared = {tensor.name: tensor for tensor in frontend.get_declared_inputs(request.spec, request.dtype)}
    errors = _find_unknown_names("inputs", request_inputs, "input", declared)
    inputs = {}
    for name, tensor in declared.items():
        span = tensor.span
        if name in request_inputs:
            try:
                inputs[name] = parse_tensor(name, request_inputs[name], tensor.dtype, blobs, allow_overflow=False)
            except DiagnosedError as error:
                errors += (entry.model_copy(update=span._asdict() if span else {}) for entry in error.diagnostics)
        elif require_complete:
            hint = f'add it to `inputs`, or define it in the spec; {{"{name}": {{"fill": 1}}}} generates one'
            errors.append(make_diagnostic("error", "bad-input", f"the input `{name}` is missing", span, hint))

    shapes = tuple((name, shape) for name, parsed in inputs.items() if (shape := parsed.shape) is not None)
    try:
        sizes = tuple(request.sizes.items())
        signature = signatures.get_signature(
            request.spec, request.dtype, sizes, shapes, require_complete and not errors
        )
    except DiagnosedError as error:
        raise DiagnosedError(*error.diagnostics, *errors[:MAX_DIAGNOSTICS]) from None

    outputs = signature.checked.outputs
    errors += _find_unknown_names("expect", request_expect, "output", outputs)
    errors += _find_unknown_names("tolerance", request.tolerance, "output", outputs)
    expect = {}
    for name in filter(outputs.__contains__, request_expect):
        try:
            expect[name] = _parse_expectation(name, request_expect[name], outputs[name], blobs)
        except DiagnosedError as error:
            errors += (
                entry.model_copy(update={"message": f"in `expect`, {entry.message}"}) for entry in error.diagnostics
            )
    if errors:
        raise DiagnosedError(*errors[:MAX_DIAGNOSTICS])
    return BoundTensors(signature, inputs, expect)


def make_submission(request: JobRequest, bound: BoundTensors, limits: RequestLimits) -> Submission:
    """Return the job to queue. Raise a 413 error if its inputs and outputs exceed `limits.job_bytes`."""
    signature, checked = bound.signature, bound.signature.checked
    fields = {name: getattr(request, name) for name in JobOptions.model_fields}
    fields["sizes"] = request.sizes | {name: value for name, value in checked.sizes.items() if value is not None}
    options = JobOptions.model_construct(**fields)
    capabilities = signature.required_capabilities
    if request.f16 == "native":
        capabilities |= _NATIVE_HALF
    if not request.run:
        return Submission(task=Task(options=options), required_capabilities=capabilities)

    output_bytes = _count_bytes(checked.outputs)
    total_bytes = _count_bytes(checked.inputs) + output_bytes
    if total_bytes > limits.job_bytes:
        raise make_too_large_error(
            f"the job's inputs and outputs take {format_byte_count(total_bytes)}", limits.job_bytes
        )
    packer = InlineDataPacker()
    inputs, expect = (
        {
            name: packer.add_tensor(parsed, tensors[name].dtype, _get_shape(tensors[name]))
            for name, parsed in parsed_tensors.items()
        }
        for parsed_tensors, tensors in ((bound.inputs, checked.inputs), (bound.expect, checked.outputs))
    )
    task = Task(options=options, inputs=inputs, expect=expect)
    return Submission(
        task=task, inline_data=packer.get_data(), required_capabilities=capabilities, output_bytes=output_bytes
    )


def _get_shape(tensor: CheckedTensor) -> tuple[int, ...]:
    """Return the shape of a tensor whose extents are all bound."""
    return cast(tuple[int, ...], tuple(tensor.shape))


def _count_bytes(tensors: Mapping[str, CheckedTensor]) -> int:
    return sum(
        math.prod(validate_shape(f"`{name}`", _get_shape(tensor))) * tensor.dtype.itemsize
        for name, tensor in tensors.items()
    )


def _parse_expectation(name: str, value: Any, output: CheckedTensor, blobs: Mapping[str, TensorFile]) -> ParsedTensor:
    """Parse an entry of `expect` in the dtype of `output`, and check its shape."""
    parsed = parse_tensor(name, value, output.dtype, blobs, allow_overflow=True)
    if parsed.shape is None or None in output.shape:
        return parsed
    shape = _get_shape(output)
    # A nested list cannot express the extents that follow a zero extent.
    if parsed.shape != shape and not (0 in shape and parsed.shape == (*get_list_extents(shape), 0)):
        message = f"`{name}` has shape {list(parsed.shape)}, but the output has {list(shape)}"
        raise DiagnosedError(make_diagnostic("error", "shape-mismatch", message))
    return parsed


def _find_unknown_names(field: str, names: Collection[str], kind: str, known: Collection[str]) -> list[Diagnostic]:
    """Return an error for each of `names` in the request's `field` that is not a `known` "input" or "output"."""
    errors = []
    for name in [name[:100] for name in names if name not in known][:MAX_DIAGNOSTICS]:
        known_names_hint = f"its {kind}s are {reprlib.repr(list(known))}" if known else f"it has no {kind}s"
        message = f"`{field}` names `{name}`, which is not an {kind} of the spec"
        errors.append(
            make_diagnostic("error", "bad-input", message, hint=suggest_name(name, known) or known_names_hint)
        )
    return errors
